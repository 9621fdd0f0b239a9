"""A real MinIO server on loopback."""

import os
import socket
import subprocess
import time
import uuid

import s3fs

ACCESS_KEY, SECRET_KEY = "test-user", "a-secret-that-must-not-leak"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Minio:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()

    def __enter__(self):
        settings = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "HOME": str(self.folder),
        }
        command = [
            "minio",
            "server",
            "--quiet",
            "--address",
            f"127.0.0.1:{self.port}",
            str(self.folder / "data"),
        ]
        self.process = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)
        for _ in range(300):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.1)
        self.process.kill()
        raise RuntimeError("MinIO did not start")

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def environment(self, port=None):
        return {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self):
        endpoint = f"http://127.0.0.1:{self.port}"
        return s3fs.S3FileSystem(
            key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=endpoint, use_listings_cache=False
        )

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.client().mkdir(name)
        return f"s3://{name}"
