apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamweir
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: streamweir
