"""The credentials that need no definition, and how tables of settings are laid over them."""

from collections.abc import Iterable

from msgspec.structs import replace

from chio_sandbox.brokers.credentials.credential import Credential
from chio_sandbox.kernel.credentials import Rules

_READ = ("GET /**", "GRAPHQL query")
_GRAPHQL_BY_GET = "GET {,/api}/graphql"  # only a POST's document is read
_API = "{,/api/v3}"  # the second is GitHub Enterprise Server's
_REPOSITORY = _API + "/repos/*/*"

# A forge has many ways to move a branch or to hand out access, and gains more. So `limit` lists what is harmless.
_GITHUB = Rules(
    hosts=("github.com", "api.github.com", "codeload.github.com", "raw.githubusercontent.com"),
    allow=_READ,
    deny=(
        _GRAPHQL_BY_GET,
        f"* {_API}/{{authorizations,applications,app,login,settings,admin,user/codespaces}}",
        f"* {_API}/{{copilot,codespaces,vscs}}_internal",
        f"* {_API}/{{repos/*,repositories,orgs,organizations,enterprises}}/*/"
        "{hooks,secret-scanning,credential-authorizations,actions/{*variables,runners/downloads},"
        "environments/*/variables}",
    ),
    limit=(
        *_READ,
        f"POST {_REPOSITORY}/{{issues,pulls,issues/*/{{comments,labels,assignees,reactions}}}}",
        f"POST {_REPOSITORY}/pulls/*/{{comments,comments/*/replies,requested_reviewers}}",
        f"PATCH {_REPOSITORY}/{{issues,pulls}}/{{*,comments/*}}",
        f"DELETE {_REPOSITORY}/issues/*/{{labels/*/**,assignees}}",
        f"POST {_API}/markdown",
        "GRAPHQL {create,update,close,reopen}{Issue,PullRequest}",
        "GRAPHQL {addComment,updateIssueComment,addReaction,requestReviews*,markPullRequestReadyForReview}",
        "GRAPHQL {convertPullRequestToDraft,addLabelsToLabelable,removeLabelsFromLabelable}",
        "GRAPHQL {addAssigneesToAssignable,removeAssigneesFromAssignable,replaceActorsForAssignable}",
    ),
)
# GitLab may be served under a path. Any longer one here would also match a repository's files of the same names.
_PREFIX = "{,/*,/*/*,/*/*/*}"
_GITLAB_SECRETS = (
    f"GET {_PREFIX}/api/graphql",
    f"* {_PREFIX}/jwt/auth",
    "* /**/api/v4/{admin,application,applications,hooks,runners,geo,geo_nodes,license}",
    "* /**/api/v4/{projects,groups}/*/{variables,triggers,hooks,integrations,services,secure_files,terraform,export,"
    "export_relations,clusters,runners,remote_mirrors,error_tracking,pipeline_schedules,pipelines/*/variables}",
    "* /**/api/v4/**/packages/conan/*/users/authenticate",  # it trades the token for another
)
# Comments and edits are left out, since GitLab obeys a line such as "/merge" in them.
_GITLAB = Rules(
    hosts=("gitlab.com",),
    allow=_READ,
    deny=(
        *_GITLAB_SECRETS,
        "* /{oauth,admin,**/-/{profile,user_settings,settings}}",
        f"* {_PREFIX}/oauth/{{token,authorize,authorize_device,applications,revoke}}",
        f"* {_PREFIX}/admin/{{application_settings,applications,hooks,runners,users}}",
    ),
    limit=(*_READ, "POST /api/v4/projects/{*,*%2F**}/{merge_requests,issues}"),
)
# Where npm, Artifactory, Nexus and devpi give out tokens. GitLab is an index too, and takes one token for everything.
_INDEX_TOKENS = (
    *_GITLAB_SECRETS,
    "* /**/{-/npm/v1/tokens,-/v1/login,-/user,api/npm/auth,api/npm/*/auth,api/security,access/api,+login}",
    "* /**/service/{rest,siesta}/**/{user-token,user-tokens,current-user}",
)
_NPM_AUDIT = "POST /**/-/npm/v1/security/{advisories/bulk,audits,audits/quick}"

READY_MADE = {
    each.name: replace(each, like=each.name)
    for each in (
        Credential("github", _GITHUB, ("GH_TOKEN", "GITHUB_TOKEN"), ("gh", "auth", "token", "--hostname=github.com")),
        Credential("gitlab", _GITLAB, ("GITLAB_TOKEN",)),
        Credential("pypi", Rules(deny=_INDEX_TOKENS), ("PYPI_TOKEN",), username="__token__"),
        Credential(
            "npm", Rules(("registry.npmjs.org",), allow=("GET /**", _NPM_AUDIT), deny=_INDEX_TOKENS), ("NPM_TOKEN",)
        ),
    )
}
FORGES = ("github", "gitlab")
# A forge's description of a repository holds these, and each is a credential of its own.
TOKEN_FIELDS = ("temp_clone_token", "runners_token")
_PLACEHOLDER_IN = {"github": ("GH_TOKEN", "GH_ENTERPRISE_TOKEN"), "gitlab": ("GITLAB_TOKEN",)}
_URL_IN = {"pypi": ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), "npm": ("npm_config_registry", "YARN_NPM_REGISTRY_SERVER")}


def combined(declared: Iterable[Credential]) -> dict[str, Credential]:
    """Every credential, given the [credentials.NAME] tables of all settings files, earliest first."""
    known = dict(READY_MADE)
    for later in declared:
        earlier = known.get(later.name, Credential(later.name))
        denied = earlier.rules.deny
        if later.like:
            earlier = replace(READY_MADE[later.like], name=later.name, key_env=(), key_command=())
        # A command's key was meant for the earlier hosts, and never stands in for a variable that is named later.
        if {"hosts", "key_env"} & later.stated:
            earlier = replace(earlier, key_command=())
        rules = {name: getattr(later.rules, name) for name in later.stated if name in Rules.__struct_fields__}
        rules["deny"] = tuple(dict.fromkeys((*denied, *earlier.rules.deny, *later.rules.deny)))
        others = {name: getattr(later, name) for name in later.stated - rules.keys()}
        stated = earlier.stated | later.stated
        known[later.name] = replace(earlier, rules=replace(earlier.rules, **rules), stated=stated, **others)
    return known


def variables(credential: Credential, placeholder: str) -> dict[str, str]:
    holders = (*credential.key_env, *_PLACEHOLDER_IN.get(credential.like, ())) if placeholder else ()
    indexes = _URL_IN.get(credential.like, ()) if credential.url else ()
    return dict.fromkeys(holders, placeholder) | dict.fromkeys(indexes, credential.url)
