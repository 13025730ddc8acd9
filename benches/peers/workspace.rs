//! Work in a guest: builds beside the guest's own disk, and a clone beside git's.

use crate::figures::{Must, Unit, compare, in_guest, interleave, seconds};
use crate::file_server::{fill, source_text};
use crate::rig::Rig;

const ROUNDS: usize = 3;

pub fn repository_of(files: usize) -> Rig {
    let rig = Rig::with_repository();
    fill(&rig.workspace, files, source_text);
    // The guest sees another owner, for which git would otherwise read every file again. So it would in the first second.
    rig.host(
        "git config core.checkStat minimal; git config gc.auto 0; sleep 1; git add .; git commit -qm all; git gc -q",
    );
    rig
}

/// The seconds that `script` takes in `folder` of the sandbox `box`.
fn time(rig: &Rig, folder: &str, script: &str) -> f64 {
    seconds(|| rig.sh(&format!("cd {folder}; {script}")).ok())
}

pub fn builds() {
    let rig = Rig::with_repository();
    rig.write(".gitignore", "node_modules/\n*.o\nprogram\n");
    rig.write("usual/package.json", r#"{ "dependencies": { "express": "5.1.0" } }"#);
    rig.write("usual/Makefile", "CFLAGS = -O1\nprogram: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -o $@ $^\n");
    rig.write("usual/main.c", "int main(void) { return 0; }\n");
    for number in 0..20 {
        rig.write(
            &format!("usual/{number}.c"),
            &format!("#include <stdio.h>\n#include <stdlib.h>\n{}", source_text(number)),
        );
    }
    rig.line("create shell --name box --share /shared/node_modules").ok();
    rig.sh("(cd usual; npm install --package-lock-only --no-audit); cp -r usual shared; cp -r usual /tmp/own").ok();

    let places = ["usual", "/tmp/own", "shared"];
    let peer = "the guest's own disk";
    let script = "npm ci --prefer-offline --no-audit --no-fund";
    let [[usual, own, shared]] = interleave(ROUNDS, |side| [time(&rig, places[side], script)]);
    rig.host("test ! -e usual/node_modules/express; test -e shared/node_modules/express");
    compare(&in_guest("`npm ci` of Express, from npm's cache"), &usual, (peer, &own), Unit::Seconds, Must::AtMost(1.5));
    compare(&in_guest("The same with `--share node_modules`"), &shared, (peer, &own), Unit::Seconds, Must::Nothing);

    let [[usual, own]] = interleave(ROUNDS, |side| [time(&rig, places[side], "make -sB -j$(nproc); ./program")]);
    compare(&in_guest("A C build of 21 files"), &usual, (peer, &own), Unit::Seconds, Must::AtMost(1.5));
}

pub fn clone() {
    let rig = repository_of(50_000);
    let mut rounds = [Vec::new(), Vec::new()];
    rig.line("run shell --rm -- -c true").ok();
    // git's turn needs the guest that sbx's turn makes, and no cache outlives a round.
    for _ in 0..ROUNDS {
        rounds[0].push(seconds(|| rig.line("create shell --clone --name box").ok()));
        rounds[1].push(time(&rig, "~", "git clone -q --no-local /run/sandbox/source copy"));
        rig.sh("test -e src/499/99.c; test -e ~/copy/src/499/99.c").ok();
        rig.line("rm -f box").ok();
    }
    let work = in_guest("`sbx create --clone` of 50,000 files, start included");
    let peer = "`git clone --no-local` in it";
    compare(&work, &rounds[0], (peer, &rounds[1]), Unit::Seconds, Must::AtMost(1.0));
}
