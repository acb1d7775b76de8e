"""The Helm chart, rendered and against a real API server, and cat-factory's use of it."""

import base64
import json
import os
import re
import subprocess

import pytest
import yaml

from support.agent import holdfast
from support.kubernetes import Kubernetes, kustomized
from support.system import wait_for
from vm import ASSETS, REPO

pytestmark = [pytest.mark.from_conda_forge("kubernetes"), pytest.mark.from_conda_forge("helm")]

CHART, BASE = REPO / "deploy/helm/holdfast", REPO / "deploy/kubernetes"
MANUAL = (REPO / "docs/kubernetes.md").read_text()
PROVISION = json.loads((REPO / "deploy/cat-factory/provision.json").read_text())
# cat-factory puts nothing in the place of any other key, and says nothing.
TEMPLATE_KEYS = {"blockId", "branch", "pullNumber", "pullUrl", "repoOwner", "repoName"}
LOGINS = '{"auths": {"a.test": {"auth": "YTpi"}, "b.test": {"auth": "Yzpk"}}}'
DIGEST = "sha256:" + "a" * 64
POOL = {"matchExpressions": [{"key": "example.com/pool", "operator": "Exists"}]}
EVERY_VALUE = {
    "image": {"repository": "example.com:5000/a/b", "tag": "2", "digest": DIGEST, "pullPolicy": "Always"},
    "imagePullSecrets": [{"name": "login"}],
    "settings": {
        "HOLDFAST_IMAGES_MAX_ENTRIES": 5000000,
        "HOLDFAST_NETWORK_IPV6": False,
        "HOLDFAST_CAPACITY_GROUP": '{"groupId": "a",\n "b": "{{ c }}: #"}\n',
        "HOLDFAST_LOG_LEVEL": None,
    },
    "extensionDomain": "sandboxes.example.com",
    "secret": {"name": "mine", "data": {"HOLDFAST_IMAGES_AUTH": base64.b64encode(LOGINS.encode()).decode()}},
    "nodeSelector": {"example.com/pool": "true"},
    "tolerations": [{"key": "example.com/pool", "operator": "Exists"}],
    "affinity": {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [POOL]}}
    },
    "resources": {"limits": {"memory": "256Mi"}},
    "priorityClassName": "system-cluster-critical",
    "maxUnavailable": "10%",
    "serviceAccountAnnotations": {"example.com/role": "puller"},
    "podLabels": {"example.com/identity": "true"},
    "podAnnotations": {"example.com/team": "platform"},
    "remove": True,
}


@pytest.fixture(scope="module", autouse=True)
def helms_home(tmp_path_factory):
    for kind in ("CACHE", "CONFIG", "DATA"):
        os.environ[f"HELM_{kind}_HOME"] = str(tmp_path_factory.mktemp("helm"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    made = Kubernetes(tmp_path_factory.mktemp("kubernetes"))
    try:
        made.start().add_node("n1")
        yield made
    finally:
        made.stop()


@pytest.fixture
def kube(cluster):
    yield cluster
    helm("uninstall", "holdfast", "--ignore-not-found", kube=cluster)
    # The base's settings have a name of their own, so a release does not take them over.
    cluster.kubectl("delete", "configmaps", "-n", "holdfast", "-l", "app.kubernetes.io/name")
    # This cluster has no garbage collector.
    cluster.kubectl("delete", "pods", "-n", "holdfast", "--all", "--force")


def attempt(*arguments, values=None, kube=None):
    command = [ASSETS / "helm/bin/helm", "--namespace=holdfast", *arguments]
    command += [f"--kubeconfig={kube.admin}"] if kube else []
    command += ["--values=-"] if values else []
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=120)


def helm(*arguments, **options):
    done = attempt(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(kube, *flags, values=None):
    helm("upgrade", "--install", "holdfast", CHART, "--create-namespace", *flags, values=values, kube=kube)


def by_kind(documents):
    documents = [one for one in documents if one]
    kinds = {one["kind"]: one for one in documents}
    assert len(kinds) == len(documents)
    return kinds


def rendered(values=None):
    return by_kind(yaml.safe_load_all(helm("template", "holdfast", CHART, values=values)))


def test_by_default_the_chart_is_the_kustomize_base_without_its_namespace():
    chart, base = rendered(), by_kind(kustomized(BASE))
    del base["Namespace"]
    # kustomize does not know that these are cluster-wide, and the API server ignores the namespace that it gives them.
    for kind in ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"):
        del base[kind]["metadata"]["namespace"]
    # Each has its own way to replace the pods when a setting changes: a hash in a name, or in an annotation.
    hashed = base["ConfigMap"]["metadata"]["name"]
    assert list(chart["DaemonSet"]["spec"]["template"]["metadata"].pop("annotations")) == [
        "checksum/settings"
    ]
    assert chart == json.loads(json.dumps(base).replace(hashed, "holdfast-settings"))


def test_the_chart_has_the_programs_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == holdfast("--version").stdout.split()[1]


@pytest.mark.parametrize(
    "values", [{"settings": {"HOLDFAST_LOG_LEVEL": "debug"}}, {"secret": {"data": {"NO_PROXY": "YQ=="}}}]
)
def test_a_changed_variable_replaces_the_pods(values):
    def pod(values):
        return rendered(values)["DaemonSet"]["spec"]["template"]

    assert pod(None) == pod(None) != pod(values)


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        ("image/repository", "example.com:5000/holdfast", "example.com/holdfast:1"),
        ("image/tag", "1.10", 1.10),
        ("image/digest", DIGEST, "latest"),
        ("image/pullPolicy", "Never", "never"),
        ("imagePullSecrets", [{"name": "login"}], ["login"]),
        ("settings", {"HOLDFAST_LOG_LEVEL": "warn"}, {"log_level": "warn"}),
        ("settings", {"HOLDFAST_LABELS": "a=b"}, {"HOLDFAST_LABELS": {"a": "b"}}),
        ("settings", {"HOLDFAST_LOADER_TIMEOUT": "5m"}, {"HOLDFAST_LOADER_REMOVE": "true"}),
        ("settings", {"NO_PROXY": "a.test"}, {"HOLDFAST_EXTENSION_DOMAIN": "a.test"}),
        ("extensionDomain", "a.test", "a.test/' || '"),
        ("extensionDomain", "k8s.io.test", "node.kubernetes.io"),
        ("secret/name", "mine", ""),
        ("secret/data", {"HOLDFAST_IMAGES_AUTH": "e30="}, {"HOLDFAST_IMAGES_AUTH": "{}"}),
        ("nodeSelector", {"gpu": "true"}, {"gpu": True}),
        ("tolerations", [{"operator": "Exists"}], [{"operater": "Exists"}]),
        ("resources/limits/memory", "1Gi", "1 GB"),
        ("maxUnavailable", 2, 0),
        ("maxUnavailable", "100%", "many"),
        ("podLabels", {"team": "a"}, {"app.kubernetes.io/name": "a"}),
        # A template would take this string for true.
        ("remove", False, "false"),
    ],
)
def test_a_bad_value_is_refused_by_name(path, good, bad):
    for key in reversed(path.split("/")):
        good, bad = {key: good}, {key: bad}
    assert "DaemonSet" in rendered(good)
    refusal = attempt("template", CHART, values=bad).stderr
    assert "specifications of the schema" in refusal
    assert f"'/{path}" in refusal or "'log_level'" in refusal, refusal


@pytest.mark.parametrize("values", [{"nodeselector": {}}, {"image": {"nodeselector": "a"}}])
def test_an_unknown_value_is_refused(values):
    assert "'nodeselector' not allowed" in attempt("template", CHART, values=values).stderr


def test_every_value_reaches_the_cluster(kube):
    assert EVERY_VALUE.keys() == yaml.safe_load((CHART / "values.yaml").read_text()).keys()
    install(kube, values=EVERY_VALUE)
    made = by_kind(
        kube.get(
            "daemonset,configmap,secret,serviceaccount,quota",
            "-n",
            "holdfast",
            "-l",
            "app.kubernetes.io/name",
        )["items"]
    )
    spec = made["DaemonSet"]["spec"]
    metadata, pod = spec["template"]["metadata"], spec["template"]["spec"]
    [loader] = pod["containers"]
    for field in ("imagePullSecrets", "tolerations", "affinity", "priorityClassName"):
        assert pod[field] == EVERY_VALUE[field]
    assert pod["nodeSelector"] == {"kubernetes.io/os": "linux", "example.com/pool": "true"}
    assert (loader["image"], loader["imagePullPolicy"]) == (f"example.com:5000/a/b@{DIGEST}", "Always")
    assert loader["resources"]["limits"] == {"memory": "256Mi"}
    assert {"name": "HOLDFAST_LOADER_REMOVE", "value": "true"} in loader["env"]
    assert loader["envFrom"][1]["secretRef"]["name"] == made["Secret"]["metadata"]["name"] == "mine"
    assert made["Secret"]["data"] == EVERY_VALUE["secret"]["data"]
    assert made["ConfigMap"]["data"] == {
        "HOLDFAST_CAPACITY_GROUP": EVERY_VALUE["settings"]["HOLDFAST_CAPACITY_GROUP"],
        "HOLDFAST_EXTENSION_DOMAIN": "sandboxes.example.com",
        "HOLDFAST_IMAGES_MAX_ENTRIES": "5000000",
        "HOLDFAST_KUBERNETES_DEVICE_PLUGIN": "true",
        "HOLDFAST_NETWORK_IPV6": "false",
    }
    assert spec["updateStrategy"]["rollingUpdate"]["maxUnavailable"] == "10%"
    assert metadata["labels"]["example.com/identity"] == "true"
    assert metadata["annotations"]["example.com/team"] == "platform"
    assert made["ServiceAccount"]["metadata"]["annotations"]["example.com/role"] == "puller"
    [scope] = made["ResourceQuota"]["spec"]["scopeSelector"]["matchExpressions"]
    assert scope["values"] == ["system-cluster-critical"]


def test_the_loader_is_admitted_by_the_charts_quota_and_the_namespace_outlives_the_release(kube):
    install(kube)
    [loader] = wait_for(lambda: kube.get("pods", "-n", "holdfast")["items"], 120)
    pod = {key: loader["spec"][key] for key in ("priorityClassName", "containers", "volumes")}
    helm("uninstall", "holdfast", kube=kube)
    wait_for(lambda: "insufficient quota to match these scopes" in kube.refusal_of_pod("holdfast", pod))
    assert kube.get("namespace", "holdfast")["status"]["phase"] == "Active"


def test_the_agents_rights_follow_the_extension_domain(kube):
    def refusal(label):
        patch = json.dumps({"metadata": {"labels": {label: "true"}}})
        words = ["patch", "node", "n1", "--subresource=status", "--dry-run=server", "-p", patch]
        return kube.attempt(*words, kubeconfig=agent).stderr

    install(kube, values={"extensionDomain": "a.test"})
    agent = kube.loader_credentials("n1")
    wait_for(lambda: "only its own labels" in refusal("sandbox.holdfast.example/ready"))
    wait_for(lambda: refusal("sandbox.a.test/ready") == "")


def test_the_chart_takes_over_from_the_base(kube):
    kube.kubectl("apply", "-k", BASE)
    before = kube.get("daemonset", "-n", "holdfast", "holdfast-loader")
    install(kube, *re.search(r"--take-ownership[^`\n]*", MANUAL)[0].split())
    after = kube.get("daemonset", "-n", "holdfast", "holdfast-loader")
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    [loader] = after["spec"]["template"]["spec"]["containers"]
    assert loader["envFrom"][0] == {"configMapRef": {"name": "holdfast-settings"}}


def test_the_manuals_values_keep_the_loader_to_its_own_nodes():
    values = yaml.safe_load(MANUAL.split("# my-values.yaml")[1].split("```")[0])
    pod = rendered(values)["DaemonSet"]["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"kubernetes.io/os": "linux", "example.com/pool": "sandboxes"}


def test_the_provision_config_passes_cat_factorys_schema():
    def parse(document):
        script = """
            import { kubernetesProvisionConfigSchema as schema } from '@cat-factory/contracts'
            import { parse } from 'valibot'
            console.log(JSON.stringify(parse(schema, JSON.parse(process.argv[1]))))
        """
        command = ["node", "--input-type=module", "-e", script, json.dumps(document)]
        return subprocess.run(command, cwd=ASSETS / "schemas", capture_output=True, text=True, timeout=60)

    done = parse(PROVISION)
    # The schema drops keys that it does not know.
    assert done.returncode == 0 and json.loads(done.stdout) == PROVISION, done.stderr
    [release] = PROVISION["helmReleases"]
    assert "ValiError" in parse(PROVISION | {"helmReleases": [release | {"version": "latest"}]}).stderr


def test_the_provision_config_uses_only_template_keys_that_exist():
    used = set(re.findall(r"\{\{\s*([\w.]+)\s*\}\}", json.dumps(PROVISION)))
    assert used and used <= TEMPLATE_KEYS


def test_cat_factorys_commands_install_the_shared_release_and_the_sample(kube, tmp_path):
    [release], [image] = PROVISION["helmReleases"], PROVISION["images"]
    assert (release["scope"], release["name"], release["namespaceTemplate"]) == (
        "shared",
        "holdfast",
        "holdfast",
    )
    helm("package", CHART, f"--destination={tmp_path}")
    package = tmp_path / f"{release['chart'].rsplit('/', 1)[1]}-{release['version']}.tgz"
    [secret] = release["valuesSecretRefs"]
    given = [
        "--create-namespace",
        "--set-string",
        f"{secret['path']}={base64.b64encode(LOGINS.encode()).decode()}",
    ]
    override = {"name": image["name"], "newName": image["newNameTemplate"], "newTag": image["newTagTemplate"]}
    source = os.path.relpath(REPO / PROVISION["manifestSource"]["path"], tmp_path)
    for block in ("a", "b"):
        namespace = PROVISION["namespaceTemplate"].replace("{{blockId}}", block)
        kube.kubectl("create", "namespace", namespace)
        helm("upgrade", "--install", release["name"], package, *given, values=release["values"], kube=kube)
        overlay = {"namespace": namespace, "resources": [source], "images": [override]}
        (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
        kube.kubectl("apply", "-k", tmp_path)
    made = kube.get("daemonsets,jobs", "--all-namespaces")["items"]
    assert [one["metadata"]["namespace"] for one in made] == ["holdfast", "rollouts-a", "rollouts-b"]
    # The second environment has not replaced the loaders.
    assert made[0]["metadata"]["generation"] == 1
    images = {one["spec"]["template"]["spec"]["containers"][0]["image"] for one in made}
    assert images == {f"{override['newName']}:{override['newTag']}"}
    stored = kube.get("secret", "-n", "holdfast", "holdfast-secrets")["data"]["HOLDFAST_IMAGES_AUTH"]
    assert base64.b64decode(stored).decode() == LOGINS
