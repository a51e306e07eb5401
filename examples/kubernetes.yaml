# Two pods of eight GPUs. Set the image (any with Meshwright installed) and the volume, which holds run.toml, the data
# and the run, and which every pod must be able to write. Then: kubectl apply -f examples/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: meshwright
spec:
  # Gives each pod a name, such as train-0.meshwright.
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
  completions: 2 # As --nnodes.
  parallelism: 2
  # When one pod fails they all do, and each counts. Their replacements resume from the last checkpoint.
  backoffLimit: 12
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: meshwright
      restartPolicy: Never
      # An eviction is a SIGTERM: the ranks finish their step and save, for which torchrun gives them 30 s.
      terminationGracePeriodSeconds: 60
      containers:
        - name: train
          image: your-image
          workingDir: /shared
          env:
            - name: RUN_DIR
              value: runs/first
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.meshwright
            - --master-port=29500
            - --no-python
            - bash
            - -c
            - |
              trap : TERM
              meshwright train run.toml "run.dir=$RUN_DIR" || exit
              # When one pod is evicted, the others save and end with status 0. They must fail, to be started again.
              grep -E '"kind": "(start|finish)"' "$RUN_DIR/events.jsonl" | tail -n 1 | grep -q '"kind": "finish"'
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: shared
              mountPath: /shared
            - name: shm # NCCL needs more than a container's 64 MB.
              mountPath: /dev/shm
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: your-volume
        - name: shm
          emptyDir:
            medium: Memory
