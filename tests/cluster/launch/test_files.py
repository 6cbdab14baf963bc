"""`ray up` files, shipped and written, and the host lists that they come from."""

import contextlib
import json
import re
import shlex
import socket
import string
import subprocess

import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cluster.launch import first_deploy
from cluster.launch.host_list import Host, HostList, parse
from cluster.launch.ray_file import SOURCE, SOURCE_PARTS, listed_hosts
from configs.errors import UserError
from configs.load.loading import load_fleet
from serve.engine.options import VLLM_VERSION
from tests.cluster.launch import shipped

ROOT = shipped.FOLDER.parents[1]
NAMES = {"gpu01": "10.0.0.1", "gpu02": "10.0.0.2", "me": "127.0.1.1"}
PAIR = [Host("10.0.0.1", "MI355X", 8), Host("10.0.0.2", "MI355X", 8)]


def resolve(name):
    if name not in NAMES:
        raise socket.gaierror
    return NAMES[name]


def as_ray_reads(config):
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepared := prepare_config(config))
    return prepared


@pytest.mark.parametrize("name", shipped.EXAMPLES)
def test_a_shipped_file_is_valid_for_ray_and_names_what_exists(name):
    text = (shipped.FOLDER / f"{name}.yaml").read_text()
    assert text == shipped.text(name), "run `python -m tests.cluster.launch.shipped`"
    config = as_ray_reads(yaml.safe_load(text))
    assert config["auth_mode"] == "token"
    assert all((ROOT / local).exists() for local in config["file_mounts"].values())
    fleet = shlex.split(config["head_start_ray_commands"][-1])[3]
    assert load_fleet(fleet.replace(SOURCE, str(ROOT))).fleet.models


def test_the_image_is_of_the_tested_vllm_and_copies_only_what_hosts_are_sent():
    text = (shipped.FOLDER / "Dockerfile").read_text()
    assert f"vllm-openai-rocm:v{VLLM_VERSION}@sha256:" in text
    copied = {word for line in re.findall(r"^COPY (.+) \S+$", text, re.MULTILINE) for word in line.split()}
    assert copied == set(SOURCE_PARTS) - {"Makefile"}


@pytest.mark.parametrize(
    "text",
    [
        "10.0.0.1 MI355X 8\n10.0.0.2 MI355X 8\n",
        "# rack 4\r\n\r\n 10.0.0.1\t8xmi355x  # head\r\n10.0.0.2 mi355x:8\r\n10.0.0.2 8 x MI355X",
        'Rack 4 inventory;;\nHost;GPU;Count\n"10.0.0.1";AMD Instinct MI355X;8.0\n;;\n10.0.0.2;MI355X;8\n',
        "10.0.0.2 node2 node2.lan MI355X slots=8\n10.0.0.1 node1 head MI355X slots=8 max_slots=8",
        "gpu[01-02] MI355X 8",
        "- gpu01:22, MI355X, 8\n- gpu02, MI355X, 8",
        "[workers]\nb ansible_host=10.0.0.2 MI355X 8\n"
        "[head]\na ansible_host=10.0.0.1 MI355X 8\n[all:vars]\nansible_port = 22",
        "; 10.0.0.7\n[rack]\nbig ansible_host=gpu01 accelerator=MI355X gpus=8\n"
        "gpu02 8xMI355X ansible_python_interpreter=/bin/python3\n[all:children]\nrack",
        "Our hosts\nIP address | GPU type | Number of GPUs\n10.0.0.1|MI355X|8\n10.0.0.2|MI355X|8",
        "10.0.0.1 alpha.lan alpha 8xMI355X\n10.0.0.2 ip-10-0-0-2 8xMI355X",
        "10.0.0.1,10.0.0.2 MI355X 8",
    ],
)
def test_a_host_list_is_read_however_it_was_kept(text):
    assert parse(text, "hosts", resolve).hosts == PAIR


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# none", "no hosts"),
        ("10.0.0.1\n10.0.0.256", r"hosts:2: '10.0.0.256' is not an IPv4"),
        ("10.0.0.1 MI355", "not a known accelerator"),
        ("10.0.0.1 draftrs", "did you mean `drafters`"),
        ("10.0.0.1:2222", "port 22"),
        ("gpu03", "no host is named 'gpu03'"),
        ("me", "other hosts cannot reach"),
        ("a@10.0.0.1\nb@10.0.0.2", "one SSH user"),
        ("10.0.0.1 head\n10.0.0.2 head", "one head"),
        ("10.0.0.1 8\n10.0.0.1 4", "listed earlier"),
        ("node1 203.0.113.1 10.0.0.1", "2 addresses"),
        ("gpu[1-99999999]", "range of 1 to 1024"),
        ("10.0.0.1\n10.0.0.9 pool", "hosts:2: 'pool' is not understood; the roles are .*drafters"),
        ("10.0.0.9 pool2", "'pool2' is not understood"),
        ("10.0.0.9 spare", "'spare' is not understood"),
        ("10.0.0.9,#N/A,drafters", "'#N/A' is not a host"),
        ("10.0.0.9 192GB", "'192GB' is not understood"),
        ("10.0.0.9 8xH100", "'8xH100' is not a known accelerator"),
        ("10.0.0.9 role=pool", "'pool' is not a value of `role`"),
        ("10.0.0.9 gpus=eight", "'eight' is not a value of `gpus`"),
        ("10.0.0.9 gpu=8", "the setting `gpu` is not understood"),
        ("10.0.0.9 ansible_port=2222", "`ansible_port` is '2222'"),
        ("10.0.0.9 ansible_ssh_private_key_file=k", "`ansible_ssh_private_key_file`.*--identity"),
        (
            "10.0.0.9\n[all:vars]\nansible_password=sesame",
            "^(?!.*sesame).*:3: the setting `ansible_password`",
        ),
        ("10.0.0.9\n[all:vars]\ngpus=8", "`gpus` is not read for a whole group"),
        ("a@10.0.0.9\n[all:vars]\nansible_user=b", "one SSH user, not a and b"),
        ("[pool]\n10.0.0.9", r"the group \[pool\] is not a role"),
        ("[a]\n10.0.0.9\n[drafters:children]\na", r"\[drafters:children\] is not read"),
        ("[a]\n10.0.0.1\n[all:children]\n10.0.0.9", "hosts:4: '10.0.0.9' is not a group"),
        ("10.0.0.1 worker\n10.0.0.2", "it is a worker; mark one `head`"),
        ("[workers]\n10.0.0.1\n[login]\n10.0.0.2", "it is a worker; mark one `head`"),
        ("host,cpus\n10.0.0.9,32", "the column 'cpus' is not understood"),
        ("gpu01\nhost\ngpu02", "no host is named 'host'"),
        ("10.0.0.1\n; 10.0.0.2", "begin a comment with `#`"),
    ],
)
def test_a_doubtful_host_list_is_refused_with_the_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        parse(text, "hosts", resolve)


@pytest.mark.parametrize(
    "text",
    [
        "[gpus]\n10.0.0.1\n[all:vars]\nansible_user=ops",
        "[gpus:vars]\r\nansible_ssh_user = 'ops'\r\n[gpus]\r\n10.0.0.1",
        '10.0.0.1 ansible_user="ops"',
        "ops@10.0.0.1",
    ],
)
def test_the_lists_ssh_user_is_honoured_wherever_it_stands(text):
    assert parse(text, "hosts", resolve) == HostList([Host("10.0.0.1")], "ops")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(string.ascii_letters, min_size=2, max_size=9), st.sampled_from(["{}", "{}=1", "gpus={}"]))
def test_a_word_beside_an_address_changes_the_host_or_is_refused(word, form):
    assume(word.lower() not in ("amd", "instinct", "gpus", "worker", "workers", "head"))
    with contextlib.suppress(UserError):
        assert parse(f"10.0.0.1 {form.format(word)}", "hosts", resolve) != HostList([Host("10.0.0.1")])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(
        st.sampled_from([*"[]-:,;@=#x8 \n", "10.0.0.1", "gpu01", "MI355X", "head", "host"])
        | st.text(max_size=3)
    )
)
def test_any_text_gives_distinct_hosts_or_one_clear_error(pieces):
    try:
        addresses = [host.address for host in parse("".join(pieces), "hosts", resolve).hosts]
    except UserError as error:
        addresses = [error.problems[0].partition(":")[0]]
    assert len(addresses) == len(set(addresses)) > 0


def test_a_written_file_is_valid_and_holds_no_secret(written, tmp_path):
    config = written("amd@10.0.0.1 MI355X 8\n10.0.0.2 MI300X 8 drafters", env={"MY_TOKEN": "sesame"})
    hosts = listed_hosts(as_ray_reads(config))
    assert hosts == [PAIR[0], Host("10.0.0.2", "MI300X", 8, "drafters")]
    assert config["auth"]["ssh_user"] == "amd"
    assert "sesame" not in json.dumps(config)
    assert (
        load_fleet(tmp_path / "cluster.files/fleet.yaml").fleet == load_fleet(tmp_path / "fleet.yaml").fleet
    )


def test_odd_paths_stay_text_in_the_hosts_shells(written, tmp_path):
    (odd := tmp_path / "it's $(touch x); b").mkdir()
    options = written("10.0.0.1", "--model-cache", odd, folder=odd)["docker"]["run_options"][-2:]
    seen = subprocess.check_output(
        ["bash", "-c", f"printf '%s\\n' {' '.join(options)}"], text=True
    ).splitlines()
    assert seen == ["-v", f"{odd}:/root/.cache/huggingface", "-v", f"{odd}/target:{odd}/target:ro"]


def test_an_adapter_that_only_the_hosts_have_is_mounted_there(written):
    config = written("10.0.0.1", engine={"enable_lora": True, "lora_modules": ["sql=/on-hosts/sql/"]})
    assert "-v /on-hosts/sql:/on-hosts/sql:ro" in config["docker"]["run_options"]


def test_a_folder_that_only_the_hosts_have_excuses_no_other_mistake(written, tmp_path):
    with pytest.raises(UserError, match="VLLM_API_KEY") as refusal:
        written("10.0.0.1", model="/on-hosts/target", env={"VLLM_API_KEY": "sesame"})
    assert len(refusal.value.problems) == 1
    assert not list(tmp_path.glob("cluster*"))
    assert written("10.0.0.1", model="/on-hosts/target", speculation={"drafter": "/on-hosts/head"})


def test_an_edited_file_is_kept_and_an_untouched_one_is_rewritten(written, tmp_path):
    written("10.0.0.1")
    assert written("10.0.0.1\n10.0.0.2")["provider"]["worker_ips"] == ["10.0.0.2"]
    with (tmp_path / "cluster.yaml").open("a") as file:
        file.write("max_workers: 0\n")
    with pytest.raises(UserError, match="has been edited"):
        written("10.0.0.1")
    assert "max_workers" in (tmp_path / "cluster.yaml").read_text()


def test_a_replica_that_fits_on_no_listed_host_is_refused_before_anything_is_written(written, tmp_path):
    with pytest.raises(UserError, match="needs 8 MI355X on one host, and the largest has 4"):
        written("10.0.0.1 4xMI355X\n10.0.0.2 4xMI355X", accelerator="MI355X", tensor_parallel=8)
    assert not list(tmp_path.glob("cluster*"))


def test_ray_up_says_what_to_do_when_the_running_container_lacks_a_new_folder(written, tmp_path):
    file = written("10.0.0.1", accelerator="gpu")
    first_deploy._require_mounts(file)
    (tmp_path / "target").rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"started without .*/target.*run `ray down`"):
        first_deploy._require_mounts(file)
