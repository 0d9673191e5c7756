# yaml-language-server: $schema=../../../specs/schemas/berth.schema.json
apiVersion: berth/v1
kind: Conversation
metadata:
  name: data-reports
  labels: {team: data}
spec:
  platform: google-chat
  id: spaces/AAAA0000001
  profile: analyst
  mounts:
    - {source: /srv/shared/reports, target: /mnt/reports}
