# Alert rules for `rankwatch run --metrics`. See docs/monitoring.md.
# They take each run to be one scrape job. Set the times to suit your steps and --save-every.
groups:
  - name: rankwatch
    rules:
      - alert: RankwatchJobGone
        expr: >
          max by (job) (max_over_time(rankwatch_world_size[1h]))
          unless max by (job) (rankwatch_world_size)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has ended or cannot be reached. `rankwatch history` says which."

      - alert: RankwatchNoProgress
        expr: time() - max by (job) (rankwatch_last_commit_timestamp_seconds) > 900
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has made no commit for {{ $value | humanizeDuration }}. Try `rankwatch status`."

      - alert: RankwatchSaveIsOld
        expr: time() - max by (job) (rankwatch_last_save_timestamp_seconds) > 3600
        # A job that has just resumed has only the save of the job before it.
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The last save of {{ $labels.job }} is {{ $value | humanizeDuration }} old."

      - alert: RankwatchFaultsRepeat
        expr: sum by (job, kind) (increase(rankwatch_faults_total[1h])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has had three or more faults of the kind {{ $labels.kind }} in an hour."

      - alert: RankwatchNoRestartLeft
        expr: >
          max by (job) (rankwatch_restarts_left) == 0
          and max by (job) (max_over_time(rankwatch_restarts_left[1d])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The next fault ends {{ $labels.job }}."

      - alert: RankwatchGoodputIsLow
        expr: >
          sum by (job) (increase(rankwatch_badput_seconds_total[1h])) > 0.2 * 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has lost more than a fifth of the last hour."
