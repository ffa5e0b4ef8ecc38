# Source: shop/templates/web.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 6
  selector:
    matchLabels: &labels
      app: web
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: web
          image: shop/web:1.4
          ports:
            - containerPort: 8080
          readinessProbe:
            tcpSocket: {port: 8080}
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  selector: {app: web}
  ports:
    - {port: 80, targetPort: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: web
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: web}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: admin
spec:
  selector:
    matchLabels: {app: admin}
  template:
    metadata:
      labels: {app: admin}
    spec:
      containers:
        - name: admin
          image: shop/admin:1.4
---
apiVersion: v1
kind: Service
metadata:
  name: admin
spec:
  selector: {app: admin}
  ports:
    - port: 3000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: search
spec:
  replicas: 3
  selector:
    matchLabels: {app: search}
  template:
    metadata:
      labels: {app: search}
    spec:
      containers:
        - name: search
          image: shop/search:2.0
          readinessProbe:
            tcpSocket: {port: 9200}
---
apiVersion: v1
kind: Service
metadata:
  name: search
spec:
  selector: {app: search}
  ports:
    - port: 9200
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: invoices
spec:
  schedule: "0 3 * * *"
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: invoices
              image: shop/invoices:1.4
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ports
data:
  9000: shop/web:80
