//! The database that dpkg would have written, had it unpacked the packages itself.

use super::stanza::Stanza;
use std::collections::BTreeMap;

const FOLDER: &str = "var/lib/dpkg";

/// What dpkg must know of one unpacked package.
#[derive(Default)]
pub struct Record {
    /// The files of its control archive.
    pub control: BTreeMap<String, Vec<u8>>,
    pub paths: Vec<String>,
    /// The MD5 of each configuration file, by absolute path.
    pub conffiles: BTreeMap<String, String>,
}

impl Record {
    fn text(&self, name: &str) -> &str {
        self.control.get(name).and_then(|bytes| std::str::from_utf8(bytes).ok()).unwrap_or_default()
    }

    pub fn is_conffile(&self, path: &str) -> bool {
        self.text("conffiles").lines().any(|line| line.strip_prefix('/') == Some(path))
    }

    fn name(&self) -> String {
        let fields = Stanza(self.text("control"));
        match fields.get("Multi-Arch") {
            "same" => format!("{}:{}", fields.get("Package"), fields.get("Architecture")),
            _ => fields.get("Package").into(),
        }
    }

    fn status(&self) -> String {
        // With no script to run, there is nothing left for the guest to do.
        let state = if self.control.contains_key("postinst") { "unpacked" } else { "installed" };
        let mut status = format!("{}\nStatus: install ok {state}\n", self.text("control").trim_end());
        if !self.conffiles.is_empty() {
            status.push_str("Conffiles:\n");
            status.extend(self.conffiles.iter().map(|(path, md5)| format!(" {path} {md5}\n")));
        }
        status + "\n"
    }
}

/// Each file of the database: its path, mode and content.
pub fn database(records: &[Record]) -> Vec<(String, u32, Vec<u8>)> {
    let mut files = Vec::new();
    let mut texts =
        BTreeMap::from(["status", "available", "triggers/Unincorp"].map(|name| (name.into(), String::new())));
    texts.insert("info/format".to_owned(), "1\n".into());
    for record in records {
        let name = record.name();
        texts.entry("status".into()).or_default().push_str(&record.status());
        let list = record.paths.iter().map(|path| if path.is_empty() { "/.\n".into() } else { format!("/{path}\n") });
        texts.insert(format!("info/{name}.list"), list.collect());
        for (kind, content) in record.control.iter().filter(|(kind, _)| *kind != "control") {
            let is_script = ["preinst", "postinst", "prerm", "postrm", "config"].contains(&kind.as_str());
            files.push((
                format!("{FOLDER}/info/{name}.{kind}"),
                if is_script { 0o755 } else { 0o644 },
                content.clone(),
            ));
        }
        for (directive, trigger) in record.text("triggers").lines().filter_map(|line| line.trim().split_once(' ')) {
            let listener = match directive {
                "interest" | "interest-await" => name.clone(),
                "interest-noawait" => format!("{name}/noawait"),
                _ => continue,
            };
            let (file, line) = match trigger.trim() {
                path if path.starts_with('/') => ("File", format!("{path} {listener}\n")),
                named => (named, format!("{listener}\n")),
            };
            texts.entry(format!("triggers/{file}")).or_default().push_str(&line);
        }
    }
    files.extend(texts.into_iter().map(|(path, text)| (format!("{FOLDER}/{path}"), 0o644, text.into_bytes())));
    files
}
