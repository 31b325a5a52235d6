# Not run on a cluster. See docs/launchers/kubernetes.md.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A single new pod cannot join the others.
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 45
      containers:
        - name: train
          image: my-training-image
          command: [rankwatch, run]
          args:
            - --restarts=3
            - --grace=30s
            - --report-dir=/shared/reports
            - --state-dir=/shared/state
            - --on-incident=sh -c 'rankwatch report "$0" | head -c 4096 > /dev/termination-log'
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --nproc-per-node=8
            - --master-addr=train-0.train
            - train.py
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - { name: shared, mountPath: /shared }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: my-read-write-many-claim
        # For NCCL and data loaders. rankwatch does not use it.
        - name: shm
          emptyDir: { medium: Memory }
