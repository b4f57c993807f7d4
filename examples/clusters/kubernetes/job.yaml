# The workers: a pod for each machine, and in it a rank for each GPU.
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  # This gives the pods the names train-0.train, train-1.train and so on.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: bpsr-worker, job: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 0
  template:
    metadata:
      labels: {app: bpsr-worker, job: train}
    spec:
      subdomain: train
      restartPolicy: Never
      enableServiceLinks: false
      containers:
        - name: train
          image: registry.example/your-trainer
          command:
            - torchrun
            - --nnodes=3
            - --nproc-per-node=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - train.py
          env:
            - {name: DMLC_PS_ROOT_URI, value: bpsr-sched}
            # A Job that replaces this one has another, so their pods never meet.
            - name: BPSR_JOB_ID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: BPSR_TOKEN
              valueFrom:
                secretKeyRef: {name: bpsr-team, key: token}
          resources:
            limits: {nvidia.com/gpu: 2}
