# The scheduler and the servers, which serve many jobs at once.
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
          command: [bpsr-sched, --persist]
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
                matchExpressions: [{key: app, operator: In, values: [bpsr-server, train]}]
      containers:
        - name: server
          image: registry.example/bpsr-server
          command: [bpsr-server, --persist, --scheduler, bpsr-sched, --cores, "4"]
          env:
            - name: BPSR_TOKEN
              valueFrom:
                secretKeyRef: {name: bpsr, key: token}
          resources:
            requests: {cpu: "4", memory: 2Gi}
