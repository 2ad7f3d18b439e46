apiVersion: v1
kind: Service
metadata:
  name: streamweir
spec:
  selector:
    app.kubernetes.io/name: streamweir
  ports:
    - name: http
      port: 8000
      targetPort: http
