//! Images in files, and the ways of registries that Debian's does not have by itself.

use super::*;
use sbx_base::error::with_hint;
use sbx_base::progress::Silent;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};

#[derive(Default)]
struct Files(BTreeMap<String, Vec<u8>>);

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packed.write_all(bytes).and_then(|()| packed.finish()).unwrap()
}

impl Files {
    fn put(&mut self, name: &str, value: Value) {
        self.0.insert(name.into(), value.to_string().into());
    }

    fn blob(&mut self, media_type: &str, bytes: impl Into<Vec<u8>>) -> Value {
        let bytes = bytes.into();
        let descriptor = json!({"mediaType": media_type, "digest": Digest::of(&bytes), "size": bytes.len()});
        self.0.insert(Digest::of(&bytes).path(), bytes);
        descriptor
    }

    /// Its one layer holds the architecture's name.
    fn image(&mut self, architecture: &str) -> Value {
        let platform = json!({"os": "linux", "architecture": architecture});
        let config = self.blob(CONFIG_TYPES[0], platform.to_string());
        let layer = self.blob("", zstd::encode_all(architecture.as_bytes(), 0).unwrap());
        let mut entry = self.blob("", json!({"config": config, "layers": [layer]}).to_string());
        entry["platform"] = platform;
        entry
    }

    fn tar(&self) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (name, bytes) in &self.0 {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            archive.append_data(&mut header, name, &bytes[..]).unwrap();
        }
        archive.into_inner().unwrap()
    }
}

fn content(found: Result<Found>) -> String {
    let read = found.and_then(|found| Ok(std::io::read_to_string(found.layers[0].open()?)?));
    read.unwrap_or_else(|error| with_hint(&error))
}

/// The first layer of the image in this file, or the error.
fn read(archive: &[u8], choice: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("my image"), archive).unwrap();
    content(fetch(
        &Env::default(),
        &format!("{}/my image{choice}", folder.path().display()).parse().unwrap(),
        Arch::Amd64,
        folder.path(),
        &Silent,
    ))
}

#[test]
fn a_layout_gives_the_image_for_a_guest_or_says_what_it_has() {
    let mut files = Files::default();
    let [arm, ours] = ["arm64", "amd64"].map(|architecture| files.image(architecture));
    let mut entries = [files.blob("", json!({"manifests": [arm, ours]}).to_string()), arm];
    for (entry, name) in entries.iter_mut().zip(["a.test/app:both", "a.test/app:arm"]) {
        entry["annotations"] = json!({NAME_ANNOTATIONS[0]: name});
    }
    files.put("index.json", json!({"manifests": entries}));
    assert_eq!([read(&files.tar(), "#both"), read(&gzip(&files.tar()), "#app:both")], ["amd64"; 2]);
    assert!(read(&files.tar(), "").contains("several images"));
    assert!(read(&files.tar(), "#arm").contains("another architecture: linux/arm64"));
    assert!(read(b"text", "").contains("docker save"));

    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join("blobs/sha256")).unwrap();
    files.0.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    let source = format!("{}#both", folder.path().display()).parse().unwrap();
    assert_eq!(content(fetch(&Env::default(), &source, Arch::Amd64, folder.path(), &Silent)), "amd64");
}

#[test]
fn a_change_to_any_blob_is_noticed() {
    let mut files = Files::default();
    let image = files.image("amd64");
    let blobs = files.0.clone();
    files.put("index.json", json!({"manifests": [image]}));
    assert_eq!((read(&files.tar(), "").as_str(), blobs.len()), ("amd64", 3));
    for (name, bytes) in blobs {
        let mut changed = Files(files.0.clone());
        changed.0.insert(name, vec![b' '; bytes.len()]);
        assert!(read(&changed.tar(), "").contains("does not match the digest"));
    }
}

#[test]
fn an_older_docker_save_file_is_checked_against_its_config() {
    let mut files = Files::default();
    files.put("config.json", json!({"config": {"Env": null}, "rootfs": {"diff_ids": [Digest::of(b"layer")]}}));
    files.put("manifest.json", json!([{"Config": "config.json", "RepoTags": null, "Layers": ["1/layer.tar"]}]));
    for (stored, wanted) in [(b"layer".to_vec(), "layer"), (gzip(b"layer"), "layer"), (b"other".into(), "the digest")] {
        files.0.insert("1/layer.tar".into(), stored);
        let outcome = read(&files.tar(), "");
        assert!(outcome == wanted || (wanted != "layer" && outcome.contains(wanted)), "{outcome}");
    }
}

/// Responds to each request with what `respond` makes of its path and its head. Returns its address.
fn serve(respond: impl Fn(&str, &str) -> Vec<u8> + Send + 'static) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = Vec::from_iter(lines).join("\n").to_lowercase();
            // The client hangs up once it has had enough.
            let _ = client.write_all(&respond(head.split(' ').nth(1).unwrap_or_default(), &head));
        }
    });
    address
}

fn reply(status_and_headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status_and_headers}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

#[test]
fn a_token_is_had_for_the_login_and_stays_with_the_registry_while_a_download_resumes() {
    let mut files = Files::default();
    let manifest = files.image("amd64")["digest"].as_str().unwrap().parse::<Digest>().unwrap();
    let manifest = files.0[&manifest.path()].clone();
    let storage = serve(move |path, head| {
        let blob = &files.0[&path[1..].replace(':', "/")];
        match head.split_once("range: bytes=") {
            _ if head.contains("authorization") => reply("400 No", b""),
            Some((_, range)) => reply("206 Part", &blob[range.split('-').next().unwrap().parse().unwrap()..]),
            None if blob[0] == b'{' => reply("200 OK", blob),
            None => reply("200 OK", blob).split_last_chunk::<5>().unwrap().0.into(),
        }
    });
    let tokens = serve(|path, head| match head.contains("basic dtpw") && path.contains("repository%3aapp%3apull") {
        true => reply("200 OK", br#"{"access_token": "issued"}"#),
        false => reply("401 No", b""),
    });
    let host =
        serve(move |path, head| match path.strip_prefix("/v2/app/").filter(|_| head.contains("bearer issued")) {
            Some("manifests/latest") => reply("200 OK", &manifest),
            Some(blob) => reply(&format!("307 There\r\nLocation: http://{storage}/{blob}"), b""),
            None => reply(&format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{tokens}/\""), b""),
        });
    let folder = tempfile::tempdir().unwrap();
    let reference = format!("{host}/app").parse().unwrap();
    let pull = |password: &str| {
        let settings = folder.path().join("config.json");
        std::fs::write(&settings, json!({"auths": {&host: {"username": "u", "password": password}}}).to_string())
            .unwrap();
        content(from_registry(
            Registry::open(&reference, &sbx_net::HostNetwork::direct(&[]), Some(settings)).unwrap(),
            "latest",
            None,
            Arch::Amd64,
            folder.path(),
        ))
    };
    assert_eq!(pull("p"), "amd64");
    assert!(pull("wrong").contains("refuses your login"));
}
