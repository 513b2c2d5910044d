apiVersion: v1
kind: Namespace
metadata:
  name: hfr
  labels: {pod-security.kubernetes.io/enforce: baseline}
---
# Replace each address with that of your server.
apiVersion: v1
kind: ConfigMap
metadata: {name: hfr, namespace: hfr}
data:
  AWS_ENDPOINT_URL: https://s3.example
  AWS_REGION: us-east-1
  HFR_STORE_URL: s3://hfr/store
  HFR_GALLERY_URL: postgresql://gallery@postgres.example/gallery
  HFR_MLFLOW_URL: https://mlflow.example
  HFR_PREFECT_URL: https://prefect.example
  HFR_RAY_ADDRESS: auto
