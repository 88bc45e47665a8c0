# A traced training with its agent, which saves and flushes when its pod is ended.
#
# An agent serves only its own mount namespace, so it runs in the training's container and not as a sidecar.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 6
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9747"}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600 # for the last save and its flush
      containers:
        - name: train
          image: train:latest # with PyTorch and iostall
          # The training makes its Checkpointer with signal=signal.SIGTERM, which `iostall run` passes on.
          command:
            - bash
            - -c
            - |
              iostall agent &
              iostall watch --listen "[$POD_IP]:9747" &
              iostall run -o /shared/recordings/train -- python train.py /shared/run1 /local/ckpt &
              job=$!
              trap 'kill -TERM "$job"' TERM
              while wait "$job"; code=$?; kill -0 "$job" 2>/dev/null; do :; done
              iostall checkpoint drain --timeout 5min || exit  # also after a crash: the agent ends with the container
              exit "$code"
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: 9747}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: local, mountPath: /local}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}
        - name: local
          hostPath: {path: /mnt/nvme/train, type: DirectoryOrCreate} # unlike emptyDir, it outlives the pod
