apiVersion: v1
kind: Service
metadata:
  name: tandem-engine
spec:
  # Headless, so that its name resolves to every ready engine.
  clusterIP: None
  selector: { app: tandem-engine }
  ports:
    - { name: grpc, port: 50051, targetPort: 50051, appProtocol: kubernetes.io/h2c }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tandem-engine
spec:
  selector:
    matchLabels: { app: tandem-engine }
  template:
    metadata:
      labels: { app: tandem-engine }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9090" }
    spec:
      # A Service's link variables, such as TANDEM_PORT, could be read as flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: tandem
          image: tandem-engine-cpu
          envFrom:
            - configMapRef: { name: tandem }
          env:
            - { name: TANDEM_API_KEY_FILE, value: /keys/engine }
            - { name: TANDEM_THREADS, value: "4" }
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9090 }
          # Up to 15 minutes to download and load the model.
          startupProbe:
            grpc: { port: 50051, service: liveness }
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            grpc: { port: 50051 }
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            grpc: { port: 50051, service: liveness }
            timeoutSeconds: 10
          lifecycle:
            # New calls keep coming until the pod has left its Service.
            preStop:
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        # For NCCL, under --tensor-parallel. Only what is used counts against the memory limit.
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
        - name: keys
          secret:
            secretName: tandem-keys
            items: [{ key: engine, path: engine }]
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tandem-engine
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: tandem-engine }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # An engine uses all its cores at any load, so it scales on its queue. This needs a custom metrics adapter.
    - type: Pods
      pods:
        metric: { name: tandem_engine_waiting_requests }
        target: { type: AverageValue, averageValue: "4" }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tandem-engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: tandem-engine }
