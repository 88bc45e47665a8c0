# The metrics of every node. Build the image from any Python 3.10 or newer, with `pip install .` in a clone.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: iostall-watch
spec:
  selector:
    matchLabels: {app: iostall-watch}
  template:
    metadata:
      labels: {app: iostall-watch}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9747"}
    spec:
      hostNetwork: true # the node's NICs
      hostPID: true # the jobs that `iostall run` traces in other pods
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: watch
          image: iostall:0.2.0
          command: [iostall, watch, --listen, "[$(NODE_IP)]:9747"]
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            # Under NVIDIA's runtime, these give it NVML without taking a GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: OPENBLAS_NUM_THREADS, value: "1"}
          ports:
            - {name: metrics, containerPort: 9747}
          readinessProbe:
            tcpSocket: {port: metrics}
          resources:
            requests: {cpu: 20m, memory: 96Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # These two are only for reading the spools of traced jobs.
            capabilities: {drop: [ALL], add: [SYS_PTRACE, DAC_READ_SEARCH]}
          volumeMounts:
            # The kernel shows NFS counters only for the mounts that a process sees.
            - {name: pods, mountPath: /var/lib/kubelet/pods, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        - name: pods
          hostPath: {path: /var/lib/kubelet/pods, type: Directory}
