//! What a project's tools and services add to the start of a sandbox, once they are cached.

use crate::figures::{Must, Unit, compare, in_guest, interleave, seconds};
use crate::rig::Rig;

const PROJECTS: [(&str, &[(&str, &str)]); 2] = [
    ("Node 22 and pnpm", &[(".nvmrc", "22"), ("package.json", r#"{"packageManager": "pnpm@10.18.0"}"#)]),
    ("Postgres", &[("compose.yaml", "services: {db: {image: 'postgres:16'}}")]),
];

pub fn measure() {
    for (name, files) in PROJECTS {
        let rig = Rig::new();
        for (file, text) in files {
            rig.write(file, text);
        }
        let start = |flag| rig.line(&format!("run shell --rm {flag} -- -c true")).ok();
        let [[with, plain]] = interleave(7, |side| [seconds(|| start(["", "--no-detect"][side]))]);
        let work = in_guest(&format!("A start in a project with {name}"));
        compare(&work, &with, ("with `--no-detect`", &plain), Unit::Seconds, Must::AtMost(2.0));
    }
}
