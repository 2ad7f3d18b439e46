# Apply with `kubectl apply -k deploy/kubernetes`, once the Secret exists. See docs/reference/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml

# Its name gets a hash, so a change of settings rolls the pods.
configMapGenerator:
  - name: streamweir
    files:
      - settings.toml

images:
  - name: streamweir
    newName: registry.example.com/streamweir
    newTag: 0.2.0
