"""Real Apache Kafka: one KRaft node on loopback, with a plain, a mutual-TLS and a SASL listener."""

import fcntl
import hashlib
import random
import re
import shutil
import socket
import subprocess
import time
from itertools import islice
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

POM = Path(__file__).with_name("pom.xml")
CACHE = Path(__file__).parents[3] / ".kafka"

# `admin` may do anything. The others may do only what an ACL allows.
PASSWORDS = {
    "admin": "admin-s3cret",
    "collect": "collect-s3cret",
    "process": "process-s3cret",
    "alerts": "alerts-s3cret",
    "notify": "notify-s3cret",
    "resolve": "resolve-s3cret",
    "import-repairs": "import-s3cret",
}
KEY_PASSWORD = "key-s3cret"


def missing_tools():
    missing = [tool for tool in ("java", "mvn", "openssl") if not shutil.which(tool)]
    if "java" not in missing:
        banner = subprocess.run(["java", "-version"], capture_output=True, text=True).stderr
        if not (version := re.search(r'version "(\d+)', banner)) or int(version[1]) < 17:
            missing.append("java 17")
    return missing


def free_ports(count):
    """Below the ports of outgoing connections, one of which could take it while its server is down."""

    def is_free(port):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            return False
        return True

    return list(islice(filter(is_free, random.SystemRandom().sample(range(20_000, 32_000), 200)), count))


def _jars():
    jars = CACHE / hashlib.sha256(POM.read_bytes()).hexdigest()[:12]
    CACHE.mkdir(exist_ok=True)
    # The tests run in two processes.
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.exists():
            partial = jars.with_suffix(".partial")
            fetch = ["mvn", "-q", "-B", "-f", POM, "dependency:copy-dependencies", f"-DoutputDirectory={partial}"]
            subprocess.run(fetch, check=True, stdin=subprocess.DEVNULL)
            partial.rename(jars)
    return jars


def _issue_certificates(folder):
    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)

    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2"
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for authority in ("ca", "other-ca"):
        openssl(f"{new} -nodes -subj /CN={authority} -keyout {authority}.key -out {authority}.pem")
    openssl(
        f"{new} {signed} -nodes -subj /CN=broker -addext subjectAltName=IP:127.0.0.1 -keyout broker.key -out broker.pem"
    )
    openssl(f"{new} {signed} -passout pass:{KEY_PASSWORD} -subj /CN=client -keyout client.key -out client.pem")
    (folder / "keystore.pem").write_text((folder / "broker.key").read_text() + (folder / "broker.pem").read_text())


class Kafka:
    def __init__(self, folder):
        self.folder = folder
        self.plain, self.mutual_tls, self.sasl_tls, self._controller = (f"127.0.0.1:{port}" for port in free_ports(4))
        self._java = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{_jars()}/*"]
        self._properties = folder / "server.properties"
        self._process = None
        _issue_certificates(folder)
        self._properties.write_text(self._settings())
        scram = [f"-S{name}=[name=admin,password={PASSWORDS['admin']}]" for name in ("SCRAM-SHA-256", "SCRAM-SHA-512")]
        format_storage = ["kafka.tools.StorageTool", "format", "-t", "Z3B1dmlnaWwtdGVzdC1pZA", "-c", self._properties]
        subprocess.run([*self._java, *format_storage, *scram], check=True, capture_output=True)

    def start(self):
        log = self.folder / "kafka.log"
        with log.open("ab") as output:
            command = [*self._java, "kafka.Kafka", self._properties]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        deadline = time.monotonic() + 120
        while not self._answers():
            assert self._process.poll() is None, log.read_text()[-3000:]
            assert time.monotonic() < deadline, "Kafka did not start"

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def admin(self):
        return AdminClient({"bootstrap.servers": self.plain, "log_level": 0, "reconnect.backoff.max.ms": 500})

    def _answers(self):
        try:
            return bool(self.admin().list_topics(timeout=1).brokers)
        except KafkaException:
            return False

    def _settings(self):
        listeners = f"PLAINTEXT://{self.plain},SSL://{self.mutual_tls},SASL_SSL://{self.sasl_tls}"
        users = " ".join(f'user_{name}="{password}"' for name, password in PASSWORDS.items())
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        return f"""
            process.roles=broker,controller
            node.id=1
            controller.quorum.voters=1@{self._controller}
            controller.listener.names=CONTROLLER
            listeners={listeners},CONTROLLER://{self._controller}
            advertised.listeners={listeners}
            listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
            log.dirs={self.folder / "data"}
            log.index.size.max.bytes=65536
            log.cleaner.dedupe.buffer.size=8388608
            auto.create.topics.enable=false
            offsets.topic.replication.factor=1
            offsets.topic.num.partitions=1
            group.initial.rebalance.delay.ms=0
            ssl.keystore.type=PEM
            ssl.keystore.location={self.folder / "keystore.pem"}
            ssl.truststore.type=PEM
            ssl.truststore.location={self.folder / "ca.pem"}
            listener.name.ssl.ssl.client.auth=required
            sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
            listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \\
                required {users};
            listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={scram}
            listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={scram}
            authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
            super.users=User:ANONYMOUS;User:admin;User:CN=client
        """
