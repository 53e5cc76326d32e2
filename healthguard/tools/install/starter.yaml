# healthguard's controller. docs/configuration.md has every key; relative paths start at this file.
# A line with no space after its # is an example: remove the # to use it.
version: 2

# The name in every message, and in the marks on nodes. Choose it before you enforce.
cluster: default

# observe: judge and show, and write nothing. notify: also page and open tickets. enforce: also take nodes out.
mode: observe
# Under enforce, act on a few nodes first. The others get notify.
#enforce_on: {nodes: "gpu[001-016]"}

# The controller's own folder. Never give it an agent's.
state: state

# Signs the tokens that `healthguard token` prints. It stays on the controller.
secret_file: secret

# The API and the web page. For agents on other machines, listen on 0.0.0.0:9470.
listen: 127.0.0.1:9470
# Without this, tokens travel in the clear.
#tls: {cert_file: cert.pem, key_file: key.pem}
# Where people reach the web page, for the link in messages.
#external_url: https://healthguard.example.org

# The built-in policy, and then your own files and folders, which change it: [builtin, site.yaml].
policies: [builtin]

# Where readings come from. Agents need no entry. Keep the first line and one of the others.
#sources:
#  - {type: exporter, targets: ["http://gpu[001-128]:9400/metrics"]}
#  - {type: prometheus, url: "http://prometheus:9090", selector: {cluster: train}}

# What to take nodes out of. Each manages its GPU nodes. Keep the first line and one or both of the others.
#schedulers:
#  - {type: slurm}
#  - {type: kubernetes}

limits:
  # Never more nodes out at once than this: a share of the managed nodes, or a count.
  max_out: 10%
  # Nodes that are being evicted, reset or rebooted at once.
  max_disrupting: 2

# Who is told. The files hold the secrets; put them beside this one.
#notify:
#  - {type: pagerduty, severity: [page], routing_key_file: pd.key}
#  - {type: slack, url_file: slack.url}
#  - {type: webhook, severity: [ticket, page], url: "https://desk.example.org/hook"}

# A URL that is called while the controller works, so that its silence is noticed.
#heartbeat: {url_file: heartbeat.url, interval: 1m}
