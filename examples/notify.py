"""Posts an event to a chat webhook, such as Slack's or Mattermost's.

WEBHOOK_URL=https://... elaunch --on-event 'python examples/notify.py' train.py
"""

import html
import json
import os
import sys
import urllib.request

event = json.load(sys.stdin)
# Chat services read <...> as links and mentions, and an error message may hold anything.
body = json.dumps({"text": html.escape(event["message"], quote=False)}).encode()
request = urllib.request.Request(os.environ["WEBHOOK_URL"], body, {"Content-Type": "application/json"})
urllib.request.urlopen(request, timeout=10).close()
