# One saltern server behind a Service. docs/deploying.md says how to make the image and the Secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: saltern
  labels: {app.kubernetes.io/name: saltern}
spec:
  replicas: 1
  progressDeadlineSeconds: 1200 # more than the start-up probe allows
  selector:
    matchLabels: {app.kubernetes.io/name: saltern}
  template:
    metadata:
      labels: {app.kubernetes.io/name: saltern}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service called saltern would add SALTERN_* variables
      terminationGracePeriodSeconds: 35 # preStop, the shutdown timeout, and 3 s to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: saltern
          image: saltern:local # replace with the name that you pushed it under
          args: [serve]
          env:
            - {name: SALTERN_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            - {name: SALTERN_KV_CACHE_SIZE, value: 1GiB}
            - {name: SALTERN_LOG_FORMAT, value: json}
            - {name: SALTERN_SHUTDOWN_TIMEOUT, value: "20"}
            - name: SALTERN_API_KEY
              valueFrom:
                secretKeyRef: {name: saltern, key: api-key}
            - name: SALTERN_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: saltern, key: admin-key}
          ports:
            - {name: http, containerPort: 8000}
          resources: # the CPU limit also sets the number of threads
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          # /health is 503 until the model is downloaded, packed and loaded: allow 15 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 450
          # Requests wait out a short restart of the engine, so the pod leaves only for a long one.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          # The server restarts a stuck engine without losing a request, and gives a silent reload
          # five minutes. This waits for six, and so is for a hung frontend.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 36
          # New requests get 503 from SIGTERM on, so the Service must drop the pod first.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}} # a PersistentVolumeClaim saves each new pod the download
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: saltern
  labels: {app.kubernetes.io/name: saltern}
spec:
  selector: {app.kubernetes.io/name: saltern}
  ports:
    - {name: http, port: 8000, targetPort: http}
