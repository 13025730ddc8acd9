//! A real registry, Debian's docker-registry, on loopback and behind a login. And an image to put in it.

use super::rig::{Rig, eventually};
use base64::Engine;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

const LOGIN: &str = "staff:registry-password";
/// The same, as `htpasswd -B` stores it.
const HTPASSWD: &str = "staff:$2y$04$y8.6sEXlXZ.cWMSTLD/8ruKyHJgsPQAElgqoflXS4XHajQc6sVkGy";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

const FETCH: &str = r#"
cd /tmp
apt-get download -q -o Dir::Cache=/tmp docker-registry busybox-static musl musl-dev
for package in *.deb; do dpkg-deb -x "$package" all; done
musl=all/usr/lib/x86_64-linux-musl
echo 'int puts(const char *); int main() { return puts("linked with musl") < 0; }' >hello.c
gcc -nostdlib -no-pie -Wl,--dynamic-linker=/lib/ld-musl-x86_64.so.1 hello.c $musl/crt1.o -L$musl -lc -o hello
cp hello $musl/libc.so all/usr/bin/docker-registry all/usr/bin/busybox "$OLDPWD"
"#;

/// Like Alpine: busybox and musl, with no bash, sudo or roots. Someone else has uid 1000.
const LAYERS: &str = r#"
mkdir -p 1/{bin,lib,etc,opt/{bin,old},srv} 2/{etc,opt/old}
cp "$programs"/busybox 1/bin; cp "$programs"/hello 1/opt/bin; cp "$programs"/libc.so 1/lib/ld-musl-x86_64.so.1
for name in $(1/bin/busybox --list | grep -vx busybox); do ln -s busybox "1/bin/$name"; done
printf 'root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\n' >1/etc/passwd
printf 'root:x:0:\ntools:x:50:node\nnode:x:1000:\n' >1/etc/group
printf 'PATH=/bin:/usr/bin\nfor f in /etc/profile.d/*.sh; do . $f; done\n' >1/etc/profile
touch 1/etc/gone 1/opt/old/hidden 2/etc/.wh.gone 2/opt/old/{.wh..wh..opq,new}; ln 2/opt/old/{new,twin}
tar -cf 1.tar -C 1 --owner 0 --group 0 .
tar -cf 2.tar -C 2 --owner 0 --group 0 etc; tar -rf 2.tar -C 2 --owner 7 --group 8 opt/old
"#;

/// One of `docker-registry`, `busybox`, musl's `libc.so`, and `hello`, which needs that. A guest fetches them, once.
fn program(name: &str) -> PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let fetch = || {
        let folder =
            Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("programs-{}", &digest(FETCH.as_bytes())[7..19]));
        if !folder.exists() {
            let rig = Rig::new();
            let unfinished = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            rig.sbx(&["run", "shell", unfinished.path().to_str().unwrap(), "--rm", "-m", "512m", "--", "-ec", FETCH])
                .ok();
            std::fs::rename(unfinished.keep(), &folder).unwrap();
        }
        folder
    };
    FOLDER.get_or_init(fetch).join(name)
}

/// The two layers of a small image.
pub fn alpine_like(rig: &Rig) -> [Vec<u8>; 2] {
    rig.host(&format!("mkdir ../layers; cd ../layers; programs='{}'{LAYERS}", program("").display()));
    [1, 2].map(|number| std::fs::read(rig.root.join(format!("layers/{number}.tar"))).unwrap())
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes)))
}

fn encoded_login() -> String {
    base64::prelude::BASE64_STANDARD.encode(LOGIN)
}

pub struct Registry {
    server: Child,
    storage: PathBuf,
    /// With its port.
    pub host: String,
}

impl Registry {
    /// Logs `rig` in, as `docker login` would, in `../docker/config.json`.
    pub fn start(rig: &mut Rig) -> Self {
        let program = program("docker-registry");
        let at = |name: &str| rig.root.join(name);
        let host = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let settings = json!({
            "version": "0.1",
            "http": {"addr": host},
            "storage": {"filesystem": {"rootdirectory": at("registry")}},
            "auth": {"htpasswd": {"realm": "test", "path": at("htpasswd")}},
        });
        rig.write("../htpasswd", HTPASSWD);
        rig.write("../registry.yml", &settings.to_string());
        rig.write("../docker/config.json", &json!({"auths": {&host: {"auth": encoded_login()}}}).to_string());
        let mut command = Command::new(program);
        command.arg("serve").arg(at("registry.yml")).env_clear().env("OTEL_TRACES_EXPORTER", "none");
        let server = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let registry = Self { server, storage: at("registry"), host };
        let docker = at("docker");
        eventually("the registry listens", || std::net::TcpStream::connect(&registry.host).is_ok());
        rig.env.push(("DOCKER_CONFIG", docker.to_str().unwrap().into()));
        registry
    }

    /// Returns the response's `Location`.
    fn send(&self, method: &str, url: &str, media_type: &str, body: &[u8]) -> String {
        let request = ureq::http::Request::builder().method(method).uri(url).header("content-type", media_type);
        let request = request.header("authorization", format!("Basic {}", encoded_login())).body(body).unwrap();
        let response = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build()).run(request).unwrap();
        response.headers()["location"].to_str().unwrap().into()
    }

    /// Returns its descriptor.
    pub fn push_blob(&self, name: &str, media_type: &str, bytes: &[u8]) -> Value {
        let start = format!("http://{}/v2/{name}/blobs/uploads/", self.host);
        let binary = "application/octet-stream";
        self.send(
            "PUT",
            &format!("{}&digest={}", self.send("POST", &start, binary, b""), digest(bytes)),
            binary,
            bytes,
        );
        json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()})
    }

    /// Tags it `latest`, and returns what sbx takes for it. `manifest` needs only its `config` and `layers`.
    pub fn push_manifest(&self, name: &str, mut manifest: Value) -> String {
        (manifest["schemaVersion"], manifest["mediaType"]) = (2.into(), MANIFEST.into());
        let url = format!("http://{}/v2/{name}/manifests/latest", self.host);
        self.send("PUT", &url, MANIFEST, manifest.to_string().as_bytes());
        format!("{}/{name}:latest", self.host)
    }

    /// `process` holds `Env`, `Cmd` and the like. The layers are plain tar files.
    pub fn push_image(&self, name: &str, architecture: &str, process: Value, layers: &[&[u8]]) -> String {
        let rootfs = json!({"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|layer| digest(layer)))});
        let config = json!({"os": "linux", "architecture": architecture, "config": process, "rootfs": rootfs});
        let config = self.push_blob(name, "application/vnd.oci.image.config.v1+json", config.to_string().as_bytes());
        let layers = layers.iter().map(|layer| self.push_blob(name, "application/vnd.oci.image.layer.v1.tar", layer));
        self.push_manifest(name, json!({"config": config, "layers": Vec::from_iter(layers)}))
    }

    /// The file in which it keeps a blob.
    pub fn stored(&self, blob: &[u8]) -> PathBuf {
        let digits = &digest(blob)[7..];
        self.storage.join(format!("docker/registry/v2/blobs/sha256/{}/{digits}/data", &digits[..2]))
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}
