# The cluster for training and bulk enrollment. The autoscaler adds nodes for pending work and removes idle ones.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: hfr-training, namespace: hfr}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: hfr-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300
    securityContext: &unprivileged
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}  # hfr's commands run here, and fit the final scorer
    template:
      metadata:
        labels: &labels {hfr/part: training}
      spec:
        restartPolicy: Never
        containers:
          - &node
            name: ray
            image: hfr:0.9.0
            securityContext: *unprivileged
            envFrom:
              - configMapRef: {name: hfr}
              - secretRef: {name: hfr-storage}
              - secretRef: {name: hfr-tracking}
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: cpu
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        metadata: {labels: *labels}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          containers:
            - &worker
              <<: *node
              envFrom:
                - configMapRef: {name: hfr}
                - secretRef: {name: hfr-storage}
              resources:
                limits: {cpu: "8", memory: 24Gi}
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        metadata: {labels: *labels}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - <<: *worker
              image: hfr:0.9.0-cuda
              resources:
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
