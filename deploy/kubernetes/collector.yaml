apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuvigil-collect
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: gpuvigil
      app.kubernetes.io/component: collector
  template:
    metadata:
      labels: *labels
    spec:
      nodeSelector:
        nvidia.com/gpu.present: "true"
      # Older GPU Operators and the DRA mode do not set this label. collector-client.yaml is for the nodes that have it.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}]
      # A node that is tainted for being sick is the one to go on watching.
      tolerations:
        - operator: Exists
      runtimeClassName: nvidia
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: collect
          image: gpuvigil
          args: [collect, --listen, "0.0.0.0:9640"]
          ports:
            - {name: metrics, containerPort: 9640}
          envFrom:
            - configMapRef: {name: gpuvigil}
            - secretRef: {name: gpuvigil, optional: true}
          env:
            - name: GPUVIGIL_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: GPUVIGIL_STEP_SOCKET, value: /run/gpuvigil/steps}
            - {name: GPUVIGIL_STATE_DIR, value: /var/lib/gpuvigil}
            # All GPUs, for management only, without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 512Mi}
          livenessProbe:
            exec:
              command: [sh, -c, 'find "$GPUVIGIL_HEALTH_FILE" -mmin -2 | grep -q .']
            initialDelaySeconds: 60
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 3
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: run, mountPath: /run/gpuvigil}
            - {name: state, mountPath: /var/lib/gpuvigil}
            - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
            - {name: allocations, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: run
          hostPath: {path: /run/gpuvigil, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/gpuvigil, type: DirectoryOrCreate}
        - name: pod-names
          hostPath: {path: /var/log/pods, type: Directory}
        - name: allocations
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
