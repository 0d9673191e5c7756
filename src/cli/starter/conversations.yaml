# One record for each chat conversation. Try: berth run general -- uname -a
apiVersion: berth/v1
kind: Conversation
metadata:
  name: general
spec:
  platform: slack
  id: C0000000000 # the platform's own id
