# One retraining job on the training cluster: kubectl create -f infra/kuberay/retraining.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata: {generateName: hfr-retrain-, namespace: hfr}
spec:
  clusterSelector: {ray.io/cluster: hfr-training}
  entrypoint: hfr retrain s3://hfr/faces/manifest.csv --preset person
  submitterPodTemplate:
    metadata:
      labels: {hfr/part: training}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: submitter
          image: hfr:0.9.0
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          env:
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: hfr-ray, key: auth_token}
          resources:
            limits: {cpu: 500m, memory: 1Gi}
