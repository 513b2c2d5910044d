# kubectl apply -k infra/kuberay, with KubeRay 1.6 or later; docs/cluster.md has the secrets that it needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hfr
resources: [settings.yaml, network-policy.yaml, cluster.yaml, service.yaml]
