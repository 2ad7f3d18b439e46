apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamweir
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: streamweir
  template:
    metadata:
      labels:
        app.kubernetes.io/name: streamweir
    spec:
      terminationGracePeriodSeconds: 50
      # Otherwise the Service's address arrives as STREAMWEIR_PORT=tcp://..., which is a setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: streamweir
      containers:
        - name: gateway
          image: streamweir
          ports:
            - name: http
              containerPort: 8000
          envFrom:
            - secretRef:
                name: streamweir
          env:
            - name: STREAMWEIR_CONFIG
              value: /etc/streamweir/settings.toml
            # Named one by one, so that a pod without them does not start with state of its own.
            - name: STREAMWEIR_VALKEY_URL
              valueFrom:
                secretKeyRef:
                  name: streamweir
                  key: STREAMWEIR_VALKEY_URL
            - name: STREAMWEIR_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: streamweir
                  key: STREAMWEIR_DATABASE_URL
          # The port opens only once the database is migrated.
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
          # A high threshold, because a restart aborts every stream that outlasts the drain.
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The drain refuses new streams, so the Service must first stop sending them.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: settings
              mountPath: /etc/streamweir
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: settings
          configMap:
            name: streamweir
        - name: tmp
          emptyDir: {}
