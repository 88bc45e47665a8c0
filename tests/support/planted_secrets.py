"""The ways in which a secret can stand in a command line."""

FORMS = [
    ["{}"],
    ["--pw", "{}"],
    ["--pw={}"],
    ["--wandbKey", "{}"],
    ["--seed", "{}"],
    ["-p", "{}"],
    ["-p{}"],
    ["-u", "user:{}"],
    ["wandb.api_key", "{}"],
    ["wandb.api_key={}"],
    ["+db.pw={}"],
    ["PW={}"],
    ["--export=ALL,PW={}"],
    ["--hook", "https://hooks.example.com/services/T0/B0/{}"],
    ["https://{}.example.com"],
    ["postgres://kim:{}/x@db/runs"],
    ["--data", "/mnt/shared/{}"],
    ["--config", '{"k": "{}"}'],
    ["-H", "X-Key: {}"],
    ["--", "{}"],
]
# Whatever a secret looks like, it holds these digits, so that a part of it is noticed too.
MARK = "73914"


def planted(form, secret):
    return [word.replace("{}", secret) for word in form]
