//! The databases, each with its own client. `tests/sbx/tools.rs` has Redis.

use crate::rig::Rig;

/// `query` runs SQL as the project's user, in its database.
fn keeps_its_rows(image: &str, login: &str, query: &str) {
    let rig = Rig::new();
    rig.write("compose.yaml", &format!("services:\n  db:\n    image: {image}\n    environment: {{{login}}}\n"));
    rig.line("create shell --name box -m 1g").ok();
    rig.sh(&format!("{query} 'create table notes (line text)'; {query} \"insert into notes values ('kept')\"")).ok();
    assert!(rig.sh("echo $DATABASE_URL").ok().ends_with("/shop\n"));
    for command in ["stop box", "recreate box"] {
        rig.line(command).ok();
        assert_eq!(rig.sh(&format!("{query} 'select line from notes'")).ok(), "kept\n", "after {command}");
    }
    assert_eq!(rig.logged("box", "blocked"), [""; 0]);
}

#[test]
fn postgres_keeps_its_rows() {
    keeps_its_rows("postgres:16", "POSTGRES_USER: me, POSTGRES_DB: shop", "pg_isready -q; psql $DATABASE_URL -Atc");
}

#[test]
fn mariadb_keeps_its_rows() {
    keeps_its_rows("mariadb", "MARIADB_USER: me, MARIADB_PASSWORD: word, MARIADB_DATABASE: shop", "mysql -Ne");
}
