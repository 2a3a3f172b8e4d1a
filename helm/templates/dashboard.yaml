{{- if .Values.dashboard.enabled -}}
{{- $name := printf "%s-%s" .Release.Namespace (include "margrave.fullname" .) -}}
{{- $datasource := dict "type" "prometheus" "uid" "${datasource}" -}}
{{- $panelSpecs := .Files.Get "files/panels.yaml"
      | replace "$release" (include "margrave.seriesSelector" .)
      | replace "$scoring" (include "margrave.scoringSeriesSelector" .)
      | fromYamlArray -}}
{{- $versionQuery := printf "count by (model, version) (margrave_model_info{%s}%%s)" (include "margrave.seriesSelector" .) -}}
{{- $versionAnnotation := dict
      "name" "Versions"
      "datasource" $datasource
      "enable" true
      "iconColor" "orange"
      "expr" (printf "%s unless %s" (printf $versionQuery "") (printf $versionQuery " offset $__interval"))
      "step" "1m"
      "titleFormat" "{{model}} changed to {{version}}" -}}
{{- $panels := list -}}
{{- range $index, $panel := $panelSpecs -}}
  {{- $targets := list -}}
  {{- range $legend, $query := $panel.queries -}}
    {{- $targets = append $targets (dict "refId" (printf "Q%d" (len $targets)) "expr" $query "legendFormat" $legend) -}}
  {{- end -}}
  {{- $panels = append $panels (dict
        "id" (add1 $index)
        "type" "timeseries"
        "title" $panel.title
        "datasource" $datasource
        "gridPos" (dict "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)) "w" 8 "h" 8)
        "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
        "targets" $targets) -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
{{ include "margrave.metadata" (dict "root" . "suffix" "dashboard" "labels" .Values.dashboard.labels "annotations" .Values.dashboard.annotations) }}
data:
  {{ $name }}.json: |
    {{- dict
          "uid" (printf "margrave-%s" (sha256sum $name | trunc 12))
          "title" (printf "Margrave: %s/%s" .Release.Namespace .Release.Name)
          "tags" (list "margrave")
          "schemaVersion" 39
          "refresh" "30s"
          "graphTooltip" 1
          "time" (dict "from" "now-3h" "to" "now")
          "templating" (dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")))
          "annotations" (dict "list" (list $versionAnnotation))
          "panels" $panels
        | toPrettyJson | nindent 4 }}
{{- end }}
