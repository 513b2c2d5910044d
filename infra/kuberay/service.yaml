# The HTTP service, as the cluster-internal Service hfr-search-serve-svc:8000. Expose it through an ingress with TLS.
apiVersion: ray.io/v1
kind: RayService
metadata: {name: hfr-search, namespace: hfr}
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    logging_config: {enable_access_log: false}
    applications:
      - name: hfr
        import_path: serve.deployment:application
        route_prefix: /
        deployments:
          - name: Search
            num_replicas: 2
            ray_actor_options: {num_cpus: 4}  # one replica per worker pod
  excludeHeadPodFromServeSvc: true
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: hfr-ray}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: &labels {hfr/part: search}
        spec:
          automountServiceAccountToken: false
          containers:
            - &node
              name: ray
              image: hfr:0.9.0
              securityContext:
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
                seccompProfile: {type: RuntimeDefault}
              envFrom:
                - configMapRef: {name: hfr}
                - secretRef: {name: hfr-storage}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 4Gi}
              livenessProbe: &ray-runs
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 30
                timeoutSeconds: 5
                failureThreshold: 12
              readinessProbe: *ray-runs
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          metadata: {labels: *labels}
          spec:
            automountServiceAccountToken: false
            containers:
              - <<: *node
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  limits: {cpu: "4", memory: 8Gi}  # see docs/operations.md for sizing
                readinessProbe:
                  httpGet: {path: /-/healthz, port: 8000}  # the proxy's check, which never queues behind searches
                  periodSeconds: 5
                  timeoutSeconds: 2
                  failureThreshold: 2
