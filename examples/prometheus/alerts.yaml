# Alerts for a Berth that is scraped under the job name `berth`.
groups:
  - name: berth
    rules:
      - alert: BerthDown
        expr: up{job="berth"} == 0
        for: 2m
        annotations:
          summary: The daemon does not answer.
      - alert: BerthEngineDown
        expr: berth_engine_up == 0
        for: 2m
        annotations:
          summary: "The container engine does not answer. Run: berth doctor"
      - alert: BerthImageNotReady
        expr: berth_images_not_ready > 0
        for: 5m
        annotations:
          summary: "An image is missing or stale, so work is refused. Run: berth image status"
      - alert: BerthSpecsInvalid
        expr: berth_specs_invalid == 1
        for: 5m
        annotations:
          summary: "The spec folder cannot be applied. Run: berth get runtime"
      - alert: BerthDiskLow
        expr: berth_disk_free_bytes < 2 * berth_disk_min_free_bytes
        for: 10m
        annotations:
          summary: "A disk is nearing minFreeDisk. Run: berth storage usage"
      - alert: BerthTurnsQueue
        expr: histogram_quantile(0.9, rate(berth_queue_wait_seconds_bucket{priority="Interactive"}[15m])) > 10
        for: 15m
        annotations:
          summary: People wait for their turns. Consider raising maxRunning.
      - alert: BerthRefusesWork
        expr: increase(berth_refusals_total{reason!~"Stopped|NotFound"}[15m]) > 5
        annotations:
          summary: "Work is refused as {{ $labels.reason }}. Run: berth events"
      - alert: BerthBackupIsOld
        expr: berth_backup_age_seconds > 2 * 86400 or berth_backup_failing == 1
        for: 1h
        annotations:
          summary: "Backups are failing, or the last is two days old. Run: berth doctor"
