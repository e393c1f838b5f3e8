"""deploy/aws.yaml and cluster.yaml, through Ray's own AWS code, against a mock on loopback.

The mock does not apply conditions, so these tests cannot show that AWS accepts the head's calls.
"""

import ast
import json
import re

import boto3
import pytest
import yaml
from moto.server import ThreadedMotoServer
from ray.autoscaler._private.aws import utils
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.util import prepare_config

from tests.support.helpers import ROOT, free_port

TEMPLATE = (ROOT / "deploy/aws.yaml").read_text()
CLUSTER = (ROOT / "cluster.yaml").read_text()
ADDRESS = "203.0.113.7"


@pytest.fixture(scope="module")
def ec2(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("home"), free_port()
    settings = {
        "ACCESS_KEY_ID": "made-up",
        "SECRET_ACCESS_KEY": "made-up",
        "DEFAULT_REGION": yaml.safe_load(CLUSTER)["provider"]["region"],
        "EC2_METADATA_DISABLED": "true",
        "ENDPOINT_URL": f"http://127.0.0.1:{port}",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))  # Ray saves a key there
        patch.delenv("AWS_PROFILE", raising=False)
        patch.setattr(boto3, "DEFAULT_SESSION", None)
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        (server := ThreadedMotoServer("127.0.0.1", port, verbose=False)).start()
        yield boto3.client("ec2")
        server.stop()
    utils.resource_cache.cache_clear()
    utils.client_cache.cache_clear()


@pytest.fixture(scope="module")
def filled_in(ec2):
    """cluster.yaml, after the steps of docs/cluster.md."""
    image = ec2.describe_images()["Images"][0]["ImageId"]
    values = {"Address": ADDRESS, "Bucket": "runs", "Image": image}
    stack = boto3.resource("cloudformation").create_stack(
        StackName="sweeper",
        TemplateBody=TEMPLATE,
        Parameters=[{"ParameterKey": key, "ParameterValue": values[key]} for key in values],
        Capabilities=["CAPABILITY_IAM"],
    )
    outputs = {output["OutputKey"]: output["OutputValue"] for output in stack.outputs}
    text = CLUSTER.replace("sg-REPLACE_ME", outputs["SecurityGroup"])
    return text.replace("profile-REPLACE_ME", outputs["HeadProfile"]).replace(
        "ami-REPLACE_ME", image
    )


def bootstrap(config):
    """What `ray up` makes in an account before it launches the head."""
    return AWSNodeProvider.bootstrap_config(prepare_config(config))


def describe_account(ec2):
    return ec2.describe_security_groups()["SecurityGroups"], boto3.client("iam").list_roles()[
        "Roles"
    ]


def read_statements(config):
    """Those of the head's role."""
    iam = boto3.resource("iam")
    profile = config["available_node_types"]["head"]["node_config"]["IamInstanceProfile"]["Name"]
    (role,) = iam.InstanceProfile(profile).roles
    assert not list(role.attached_policies.all())
    # The mock keeps a stack's policies as Python's text for them.
    documents = [ast.literal_eval(policy.policy_document) for policy in role.policies.all()]
    return [statement for document in documents for statement in document["Statement"]]


def test_the_unedited_file_is_refused_and_opens_nothing(ec2, capfd):
    before = describe_account(ec2)
    with pytest.raises(AssertionError):
        bootstrap(yaml.safe_load(CLUSTER))
    assert "Failed to detect a security group" in capfd.readouterr().err
    assert describe_account(ec2) == before


def test_only_the_launching_address_and_the_nodes_are_let_in(ec2, filled_in):
    before, config = describe_account(ec2), yaml.safe_load(filled_in)
    config["available_node_types"]["added"] = {"node_config": {}, "resources": {"CPU": 1}}
    nodes = bootstrap(config)["available_node_types"].values()
    assert describe_account(ec2) == before
    (name,) = {group for node in nodes for group in node["node_config"]["SecurityGroupIds"]}
    (group,) = ec2.describe_security_groups(GroupIds=[name])["SecurityGroups"]
    let_in = {
        (rule.get("ToPort") if rule["IpProtocol"] == "tcp" else "all", source[key])
        for rule in group["IpPermissions"]
        for kind, key in (
            ("IpRanges", "CidrIp"),
            ("Ipv6Ranges", "CidrIpv6"),
            ("UserIdGroupPairs", "GroupId"),
        )
        for source in rule[kind]
    }
    assert let_in == {(22, f"{ADDRESS}/32"), ("all", name)}


def test_the_head_may_make_just_the_calls_of_rays_autoscaler(filled_in):
    config, calls = bootstrap(yaml.safe_load(filled_in)), set()
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    for resource in (provider.ec2, provider.ec2_fail_fast):
        resource.meta.client.meta.events.register(
            "before-call", lambda model, **_: calls.add(f"ec2:{model.name}")
        )
    for name, node in config["available_node_types"].items():
        if name != config["head_node_type"]:
            (instance,) = provider.create_node(node["node_config"], {}, 1).values()
            assert provider.non_terminated_nodes({}) == [instance.id]
            assert provider.internal_ip(instance.id) and not instance.iam_instance_profile
            provider.set_node_tags(instance.id, {"ray-node-status": "up-to-date"})
            provider.terminate_nodes([instance.id])
    statements = read_statements(config)
    allowed = {action for statement in statements for action in statement["Action"]}
    others = {action for action in allowed if not action.startswith("s3:")}
    assert others == calls | {"iam:CreateServiceLinkedRole"}
    tag = next(tag for tag in instance.tags if tag["Value"] == config["cluster_name"])
    for statement in statements:
        if any(resource.endswith(":instance/*") for resource in statement["Resource"]):
            assert statement["Condition"]["StringEquals"] in (
                {f"aws:RequestTag/{tag['Key']}": tag["Value"]},
                {f"aws:ResourceTag/{tag['Key']}": tag["Value"]},
                {"ec2:CreateAction": "RunInstances"},
            )


def test_the_head_may_touch_only_its_own_bucket(filled_in):
    resources = {
        resource
        for statement in read_statements(yaml.safe_load(filled_in))
        if '"s3:' in json.dumps(statement["Action"])
        for resource in statement["Resource"]
    }
    assert resources == {"arn:aws:s3:::runs", "arn:aws:s3:::runs/*"}


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Address", ADDRESS, ["", "0.0.0.0", "0.0.0.0/0", f"{ADDRESS}/8", "2001:db8::1"]),
        ("Bucket", "my-runs.1", ["", "*", "runs*", "s3://runs", "runs/a"]),
    ],
)
def test_the_template_takes_one_address_and_one_bucket(name, good, bad):
    pattern = yaml.safe_load(TEMPLATE)["Parameters"][name]["AllowedPattern"]
    assert [value for value in (good, *bad) if re.fullmatch(pattern, value)] == [good]
