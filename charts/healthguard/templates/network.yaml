{{- $name := include "healthguard.name" . -}}
{{- $me := list . "controller" -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "healthguard.labels" $me | nindent 4 }}
  {{- with .Values.controller.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.controller.service.type }}
  selector: {{- include "healthguard.selector" $me | nindent 4 }}
  ports:
    - {name: api, port: {{ int .Values.controller.port }}, targetPort: api}
---
# A name for each replica, ready or not. Prometheus scrapes through it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-pods
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "healthguard.labels" (list . "replicas") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "healthguard.selector" $me | nindent 4 }}
  ports:
    - {name: api, port: {{ int .Values.controller.port }}, targetPort: api}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "healthguard.labels" $me | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "healthguard.selector" $me | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ int .Values.controller.port }}}]
      from:
        {{- range list "agent" "controller" }}
        - podSelector:
            matchLabels: {{- include "healthguard.selector" (list $ .) | nindent 14 }}
        {{- end }}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
