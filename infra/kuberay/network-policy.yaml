# Denies all ingress that the policies below do not allow, and all egress to public and metadata addresses.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: hfr, namespace: hfr}
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}, {port: 8000}]
  egress:
    - to:
        - namespaceSelector: {}
        - ipBlock: {cidr: 10.0.0.0/8}
        - ipBlock: {cidr: 172.16.0.0/12}
        - ipBlock: {cidr: 192.168.0.0/16}
        - ipBlock: {cidr: 169.254.20.10/32}  # NodeLocal DNSCache
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: hfr-training, namespace: hfr}
spec:
  podSelector:
    matchLabels: {hfr/part: training}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {hfr/part: training}
---
# Label the namespaces of your ingress and of Prometheus hfr/client=true.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: hfr-search, namespace: hfr}
spec:
  podSelector:
    matchLabels: {hfr/part: search}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {hfr/part: search}
    - from:
        - namespaceSelector:
            matchLabels: {hfr/client: "true"}
      ports: [{port: 8000}]
