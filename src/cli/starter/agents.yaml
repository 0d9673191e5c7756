# The agents' model keys. A run gets a placeholder, and only the named host gets the key.
# Store one with: berth secret set anthropic
apiVersion: berth/v1
kind: Secret
metadata:
  name: anthropic
spec:
  env: ANTHROPIC_API_KEY
  hosts: [api.anthropic.com]
---
apiVersion: berth/v1
kind: Secret
metadata:
  name: openai
spec:
  env: CODEX_API_KEY
  hosts: [api.openai.com]
---
# Try: berth run claude -- claude --print hello
apiVersion: berth/v1
kind: Conversation
metadata:
  name: claude
spec:
  platform: local
  secrets: [anthropic]
---
# Try: berth run codex -- codex exec  hello
apiVersion: berth/v1
kind: Conversation
metadata:
  name: codex
spec:
  platform: local
  secrets: [openai]
