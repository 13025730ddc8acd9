//! LMDB on both sides of a share. SQLite, which needs no install, is in the usual suite.

use crate::rig::{self, Rig};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

/// Opens the database, adds 100 rows in as many transactions, prints how many it has, and stays until its input ends.
const ADD_ROWS: &str = r#"
import lmdb, sys
open(sys.argv[1] + "-began", "w").close()
with lmdb.open("db") as db:
    for n in range(100):
        with db.begin(write=True) as transaction:
            transaction.put(f"{sys.argv[1]} {n}".encode(), bytes(200))
    print(db.stat()["entries"], flush=True)
    open(sys.argv[1] + "-wrote", "w").close()
    sys.stdin.read()
"#;

fn add_rows(mut python: Command, name: &str) -> Child {
    python.args(["-c", ADD_ROWS, name]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

fn rows_seen_by(writer: &mut Child) -> usize {
    BufReader::new(writer.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap().parse().unwrap()
}

#[test]
fn the_second_side_of_an_lmdb_database_waits_for_the_first_and_no_row_is_lost() {
    let rig = Rig::new();
    rig.host("python3 -m venv ../venv; ../venv/bin/pip install --quiet lmdb");
    rig.line("create shell --name box -m 1g").ok();
    rig.sh("pip install --quiet lmdb").ok();
    let on_host = || {
        let mut python = Command::new(rig.root.join("venv/bin/python"));
        python.current_dir(&rig.workspace);
        python
    };

    let mut first = add_rows(on_host(), "0");
    assert_eq!(rows_seen_by(&mut first), 100);
    for turn in 1..5 {
        let python = if turn % 2 == 0 { on_host() } else { rig.command(&["exec", "-i", "box", "python3"]) };
        let mut second = add_rows(python, &turn.to_string());
        rig::eventually("the second has begun", || rig.workspace.join(format!("{turn}-began")).exists());
        std::thread::sleep(std::time::Duration::from_secs(3));
        assert!(!rig.workspace.join(format!("{turn}-wrote")).exists());
        assert!(first.wait().unwrap().success());
        assert_eq!(rows_seen_by(&mut second), 100 * (turn + 1));
        first = second;
    }
    assert!(first.wait().unwrap().success());
}
