//! The databases in a Compose file, which a sandbox can run without Docker.

use super::Source;
use crate::formats::{self, entries, one_or_many, scalar};
use crate::image_name::ImageName;
use crate::{Service, Version, VersionReq, quoted};
use anyhow::Result;
use serde_json::Value;

const MAX_WORD: usize = 63;
/// How deep defaults may be within defaults.
const MAX_NESTING: usize = 8;

struct Database {
    name: &'static str,
    images: &'static [&'static str],
    port: u16,
    /// The environment variables that its images take, by preference.
    user: &'static [&'static str],
    password: &'static [&'static str],
    database: &'static [&'static str],
}

const DATABASES: [Database; 3] = [
    Database {
        name: "postgres",
        images: &["postgres", "postgresql", "postgis", "pgvector"],
        port: 5432,
        user: &["POSTGRES_USER", "POSTGRESQL_USERNAME"],
        password: &["POSTGRES_PASSWORD", "POSTGRESQL_PASSWORD"],
        database: &["POSTGRES_DB", "POSTGRESQL_DATABASE"],
    },
    Database {
        name: "redis",
        images: &["redis", "valkey"],
        port: 6379,
        user: &[],
        password: &["REDIS_PASSWORD", "VALKEY_PASSWORD"],
        database: &[],
    },
    Database {
        name: "mariadb",
        images: &["mariadb", "mysql", "mysql-server"],
        port: 3306,
        user: &["MARIADB_USER", "MYSQL_USER"],
        password: &["MARIADB_PASSWORD", "MYSQL_PASSWORD"],
        database: &["MARIADB_DATABASE", "MYSQL_DATABASE"],
    },
];
const MARIADB_ROOT_PASSWORD: [&str; 2] = ["MARIADB_ROOT_PASSWORD", "MYSQL_ROOT_PASSWORD"];

/// Only the first file that is found is read, as by Compose itself, along with its override file.
pub fn file(source: &mut Source<'_>) -> Result<()> {
    if std::mem::replace(&mut source.findings.has_compose_file, true) {
        return Ok(());
    }
    let mut compose = formats::yaml(&source.text()?)?;
    let override_name = source.name.replace(".y", ".override.y");
    if source.folder.has(&override_name) {
        match source.folder.read(&override_name).and_then(|text| formats::yaml(&text)) {
            Ok(changes) => merge(&mut compose, changes),
            Err(error) => source.note(format_args!("has an override file that cannot be read: {error:#}")),
        }
    }
    if !compose["include"].is_null() {
        source.findings.docker = Some(source.label());
    }
    for (name, settings) in entries(&compose["services"]) {
        let image = scalar(&settings["image"]).map(|image| interpolate(&image)).unwrap_or_default();
        let image = ImageName::split(&image);
        let database = DATABASES.iter().find(|database| database.images.contains(&image.name));
        match database.filter(|_| settings["build"].is_null()) {
            Some(database) => add_service(source, database, name, &image, settings),
            None => source.findings.docker = Some(source.label()),
        }
    }
    Ok(())
}

fn merge(base: &mut Value, changes: Value) {
    match (base, changes) {
        (Value::Object(base), Value::Object(changes)) => {
            for (key, change) in changes {
                merge(base.entry(key).or_insert(Value::Null), change);
            }
        }
        (Value::Array(base), Value::Array(changes)) => base.extend(changes),
        (_, Value::Null) => {}
        (base, changes) => *base = changes,
    }
}

fn add_service(source: &mut Source<'_>, database: &Database, name: &str, image: &ImageName<'_>, settings: &Value) {
    if source.findings.services.iter().any(|service| service.name == database.name) {
        return source.note(format_args!("has another {}, {}, which sbx does not start", database.name, quoted(name)));
    }
    let major = match image.name {
        "mysql" | "mysql-server" => {
            source.note("asks for MySQL, and sbx runs MariaDB in its place");
            None
        }
        // Their own numbers are not those of the database.
        "valkey" => None,
        "pgvector" => image.tag.split('-').find_map(|word| word.strip_prefix("pg")?.parse::<Version>().ok()),
        _ => image.versions().next(),
    };
    if ["postgis", "pgvector"].contains(&image.name) {
        source.note(format_args!("asks for {}, and sbx runs PostgreSQL without that extension", image.name));
    }
    if settings["volumes"].to_string().contains("docker-entrypoint-initdb.d") {
        source.note(format_args!("has first-start scripts for {}, which sbx does not run", database.name));
    }
    let environment = |names: &[&str]| names.iter().find_map(|name| variable(&settings["environment"], name));
    let mut user = environment(database.user);
    let mut password = environment(database.password).or_else(|| required_password(&settings["command"]));
    if let (None, Some(root_password)) = (&user, environment(&MARIADB_ROOT_PASSWORD)) {
        (user, password) = (Some("root".into()), Some(root_password));
    }
    // PostgreSQL's image names the database after the user.
    let database_name = environment(database.database).or(user.clone().filter(|_| database.name == "postgres"));
    let mut plain = |what: &str, value: Option<String>| {
        if value.as_deref().is_some_and(|value| !is_plain(value)) {
            source
                .note(format_args!("gives {} a {what} that sbx ignores, since it is not a plain word", database.name));
            return None;
        }
        value
    };
    let service = Service {
        name: database.name.into(),
        version: major.map_or_else(VersionReq::any, |version| VersionReq::series(&version.major().into())),
        host: is_dns_label(name).then(|| name.into()),
        port: one_or_many(&settings["ports"]).iter().find_map(|port| published_port(port, database.port)),
        user: plain("user", user),
        password: plain("password", password),
        database: plain("database", database_name),
        file: source.label(),
    };
    source.findings.services.push(service);
}

/// `environment` is a map, or a list of `NAME=VALUE`.
fn variable(environment: &Value, name: &str) -> Option<String> {
    let listed = |item: &Value| Some(item.as_str()?.strip_prefix(name)?.strip_prefix('=')?.to_owned());
    let value = scalar(&environment[name]).or_else(|| one_or_many(environment).iter().rev().find_map(listed))?;
    Some(interpolate(&value)).filter(|value| !value.is_empty())
}

/// The argument of Redis's `--requirepass`.
fn required_password(command: &Value) -> Option<String> {
    let line = interpolate(&Vec::from_iter(one_or_many(command).iter().filter_map(scalar)).join(" "));
    let password = line.split_whitespace().skip_while(|word| *word != "--requirepass").nth(1)?;
    Some(password.trim_matches(['"', '\'']).into()).filter(|_| !password.starts_with('-'))
}

/// From `[IP:]PUBLISHED:TARGET[/tcp]`, or a map with those.
fn published_port(port: &Value, target: u16) -> Option<u16> {
    let (published, found_target) = match scalar(port) {
        Some(text) => {
            let text = interpolate(&text);
            let mut parts = text.trim_end_matches("/tcp").rsplit(':').map(String::from);
            let found_target = parts.next()?;
            (parts.next()?, found_target)
        }
        None => (interpolate(&scalar(&port["published"])?), interpolate(&scalar(&port["target"])?)),
    };
    published.parse().ok().filter(|published| *published != 0 && found_target.parse() == Ok(target))
}

/// Compose's interpolation with no variable set: `${NAME:-default}` and `${NAME-default}` give the default, and other
/// forms nothing.
fn interpolate(text: &str) -> String {
    interpolate_nested(text, MAX_NESTING)
}

fn interpolate_nested(mut text: &str, levels_left: usize) -> String {
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut result = String::new();
    while let Some((before, after)) = text.split_once('$') {
        result.push_str(before);
        if let Some(rest) = after.strip_prefix('$') {
            result.push('$');
            text = rest;
        } else if let Some((inside, rest)) = split_braces(after) {
            let modifier = inside.trim_start_matches(is_name);
            if let Some(default) = modifier.trim_start_matches(':').strip_prefix('-').filter(|_| levels_left > 0) {
                result.push_str(&interpolate_nested(default, levels_left - 1));
            }
            text = rest;
        } else {
            text = after.trim_start_matches(is_name);
        }
    }
    result + text
}

/// What is in the braces that `text` starts with, and what follows them.
fn split_braces(text: &str) -> Option<(&str, &str)> {
    let inside = text.strip_prefix('{')?;
    let mut depth = 1;
    let end = inside.find(|c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        depth == 0
    });
    Some(end.map_or((inside, ""), |end| (&inside[..end], &inside[end + 1..])))
}

fn is_plain(word: &str) -> bool {
    let has_plain_characters = word.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    has_plain_characters && (1..=MAX_WORD).contains(&word.len()) && !word.starts_with('-')
}

fn is_dns_label(name: &str) -> bool {
    is_plain(name) && !name.contains('.') && !name.ends_with('-') && !name.chars().all(|c| c.is_ascii_digit())
}
