# A pool: the scheduler and the servers serve many jobs at once, which outlive any of these pods.
apiVersion: v1
kind: Service
metadata: {name: bpsr-sched}
spec:
  selector: {app: bpsr-sched}
  ports: [{port: 9000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: bpsr-sched}
spec:
  replicas: 1
  # Two at once would split the nodes between them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: bpsr-sched}
  template:
    metadata:
      labels: {app: bpsr-sched}
    spec:
      # The variables that Kubernetes would make from the Service's name begin with BPSR_.
      enableServiceLinks: false
      # It has nothing to save, and as its container's first process it doesn't get SIGTERM.
      terminationGracePeriodSeconds: 1
      containers:
        - name: sched
          image: registry.example/bpsr-server
          # The metrics need no token, and name every team's jobs.
          command: [bpsr-sched, --persist, --metrics-port, "9400"]
          ports: [{name: metrics, containerPort: 9400}]
          env:
            - name: BPSR_TOKEN
              valueFrom:
                secretKeyRef: {name: bpsr, key: token}
          resources:
            requests: {cpu: 200m, memory: 128Mi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: bpsr-server}
spec:
  replicas: 3
  selector:
    matchLabels: {app: bpsr-server}
  template:
    metadata:
      labels: {app: bpsr-server}
    spec:
      enableServiceLinks: false
      # A server gains only with a link of its own.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchExpressions: [{key: app, operator: In, values: [bpsr-server, bpsr-worker]}]
      containers:
        - name: server
          image: registry.example/bpsr-server
          command: [bpsr-server, --persist, --scheduler, bpsr-sched, --cores, "4"]
          env:
            # For all jobs, and for any one.
            - {name: BPSR_SERVER_MEMORY, value: 8G}
            - {name: BPSR_JOB_MEMORY, value: 4G}
            - name: BPSR_TOKEN
              valueFrom:
                secretKeyRef: {name: bpsr, key: token}
          resources:
            requests: {cpu: "4", memory: 10Gi}
