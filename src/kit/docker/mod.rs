//! Docker Sandboxes' kit formats, read as kits of ours. What sbx cannot honour is named: it is an error if the kit
//! requires it or if it restricts, and otherwise a warning.

mod capabilities;
mod classic;
mod parts;
mod shapes;

use crate::arguments::Head;
use crate::{Argument, Kit};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::text::Mistake;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{DefaultMessageFormatter, MessageFormatter};
use std::collections::BTreeMap;

pub const V3: &str = "docker-v3";

/// What all the formats have.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Common {
    schema_version: Option<String>,
    name: Option<String>,
    #[serde(default)]
    args: BTreeMap<String, Parameter>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Parameter {
    default: Option<String>,
    required: bool,
    description: String,
    r#enum: Vec<String>,
    pattern: Option<String>,
    env: Option<String>,
    build_arg: Option<String>,
    build_secret: Option<String>,
}

fn parse<T: DeserializeOwned>(text: &str, file: &str) -> Result<T> {
    let mut track = serde_path_to_error::Track::new();
    let parsed = serde_saphyr::with_deserializer_from_str(text, |parser| {
        T::deserialize(serde_path_to_error::Deserializer::new(parser, &mut track))
    });
    parsed.map_err(|error| {
        let line = error.location().map_or(1, |at| at.line());
        let message = DefaultMessageFormatter.format_message(error.without_snippet());
        // Without the document, only the hint for an unknown value is lost.
        let document = serde_saphyr::from_str(text).unwrap_or_default();
        Mistake::explain::<T>(&document, &track.path(), message).at(file, line as usize)
    })
}

pub fn head(text: &str, file: &str) -> Result<Head> {
    let Common { name, args, .. } = parse(text, file)?;
    let argument = |Parameter { default, required, description, r#enum, pattern, .. }| Argument {
        default: default.or((!required).then(String::new)),
        choices: r#enum,
        description,
        pattern,
        by_key: false,
    };
    Ok(Head { name, args: args.into_iter().map(|(name, parameter)| (name, argument(parameter))).collect() })
}

/// `text` has had its arguments filled in, from `value`.
pub fn kit(text: &str, file: &str, value: &dyn Fn(&str) -> Option<String>) -> Result<Kit> {
    let Common { schema_version, args, .. } = parse(text, file)?;
    let mut reading = parts::Reading { file, text, kit: Kit::default() };
    match schema_version.as_deref().map(str::trim) {
        Some("1") => parse::<classic::Spec>(text, file)?.read(&mut reading, "docker-v1")?,
        Some("2") => parse::<classic::Spec>(text, file)?.read(&mut reading, "docker-v2")?,
        Some("3") => parse::<capabilities::Descriptor>(text, file)?.read(&mut reading)?,
        Some(other) => {
            return Err(hinted(format!("{file} has schemaVersion {other}, which is not 1, 2 or 3"), "upgrade sbx"));
        }
        None => return Err(hinted(format!("{file} has no schemaVersion"), "schemaVersion: \"2\", or a kit.toml")),
    }
    for (name, parameter) in args {
        reading.kit.runtime.env.extend(parameter.env.zip(value(&name)));
        if parameter.build_arg.or(parameter.build_secret).is_some() {
            reading.warn(format!("its argument {name} is for building its image, which sbx does not do"));
        }
    }
    add_keys(&parse(text, file)?, "", &mut reading.kit.docker.written);
    Ok(reading.kit)
}

fn add_keys(value: &Value, above: &str, keys: &mut Vec<String>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        keys.push(format!("{above}{key}"));
        add_keys(inner, &format!("{above}{key}."), keys);
    }
}

pub fn unbuilt(file: &str) -> anyhow::Error {
    hinted(format!("{file} needs a Dockerfile built, which sbx does not do"), "build and push it, and name the image")
}

#[cfg(test)]
mod tests {
    use crate::descriptor::tests::load;
    use crate::{Kit, Mode, TemplateValues};
    use proptest::prelude::*;
    use sbx_base::error::causes;

    const V1: &str = "schemaVersion: 1\nkind: agent\nname: a\nagent:\n  image: docker/sandbox-templates:shell\n  \
        entrypoint: {run: [a], args: [--go]}\nenvironment: {proxyManaged: [A_KEY], variables: {N: 1}}\n\
        credentials: {sources: {a: {env: [A_KEY]}}}\nnetwork:\n  allowedDomains: [a.test]\n  deniedDomains: [b.test]\n  \
        serviceDomains: {a.test: a}\n  serviceAuth: {a: {headerName: X-Key, valueFormat: 'k=%s'}}\n  \
        publishedPorts: [{container: 80}]\ncommands: {install: [{command: make, user: 1000}]}\n";
    const V2: &str = "schemaVersion: '2'\nkind: sandbox\nname: a\nsandbox:\n  image: docker/sandbox-templates:shell\n  \
        entrypoint: [a]\n  command: [--go]\nenvironment: {variables: {N: '1'}}\nports: [{container: 80}]\n\
        credentials:\n- service: a\n  apiKey: {name: A_KEY, inject: [{domain: a.test, header: X-Key, format: 'k=%s'}]}\n\
        permissions: {network: {allow: [a.test], deny: [b.test]}}\nsetup: {install: [{command: make, user: '1000'}]}\n";
    const V3: &str = "schemaVersion: '3'\nkind: mixin\nargs: {n: {default: '1', env: N}}\ncapabilities:\n\
        - {type: com.docker.sandbox/network-policy@1, config: {runtime: {allow: [a.test], deny: [b.test]}}}\n\
        - {type: com.docker.sandbox/port@1, config: {container: 80}}\n\
        - {type: com.docker.sandbox/lifecycle@1, config: {install: [{command: make, user: 1000}]}}\n\
        - type: com.docker.sandbox/credential@1\n  config:\n    service: a\n    \
        apiKey: {name: A_KEY, inject: [{domain: a.test, header: X-Key, format: 'k=%s'}]}\n";

    fn meaning(kit: &Kit) -> String {
        let mode = Mode::default();
        let credential = &kit.credentials[0];
        let rules = kit.entries(mode).map(|it| it.to_string());
        let env = kit.env(mode, &TemplateValues(&[]));
        let inject = &credential.inject[0];
        let user = kit.install.steps()[0].exec("0").user;
        let sent = format!("{:?} {} {}", credential.env, inject.host, inject.scheme.as_ref().unwrap());
        format!("{:?} {:?} {:?} {user:?} {sent}", Vec::from_iter(rules), Vec::from_iter(env), kit.ports)
    }

    #[test]
    fn the_same_kit_means_the_same_in_each_format() {
        let meant =
            r#"["allow a.test", "deny b.test"] [("N", "1")] [80] Some("1000") ["A_KEY"] a.test header:x-key:k=%s"#;
        let draft = V2.replace("permissions", "caps").replace("setup", "commands").replace("ports", "publishedPorts");
        for text in [V1, V2, &draft, V3] {
            let kit = load("spec.yaml", text).unwrap();
            assert_eq!(meaning(&kit), meant, "{text}");
            assert_eq!(
                kit.command(Mode::default(), true, Vec::new()).join(" "),
                if text == V3 { "" } else { "a --go" }
            );
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_an_error_if_it_is_required_or_restricts() {
        let warnings = |text: &str| load("s.yaml", text).map(|kit| kit.docker.warnings.join("\n"));
        let gpu = format!("{V3}- type: com.docker.sandbox/gpu@1\n");
        assert!(causes(&warnings(&gpu).unwrap_err()).contains("s.yaml, line 12: it requires com.docker.sandbox/gpu@1"));
        assert!(warnings(&format!("{gpu}  optional: true\n")).unwrap().contains("gpu@1"));
        assert!(warnings(&V2.replace("[a.test]", "['a.test:1-99']")).unwrap().contains("a.test:1-99"));
        assert!(causes(&warnings(&V2.replace("[b.test]", "['b.test:1-99']")).unwrap_err()).contains("b.test:1-99"));
        assert!(causes(&warnings(&V3.replace("apiKey", "apikey")).unwrap_err()).contains("line 11: unknown key"));
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(300))]
        #[test]
        fn a_damaged_descriptor_never_panics(which in 0..3usize, at in 0..400usize, cut in 0..20usize, put in r"[-:&*\[\]{}'é\n a]{0,4}") {
            let mut text = [V1, V2, V3][which].to_owned();
            text.replace_range(at..(at + cut).min(text.len()), &put);
            if let Err(error) = load("s.yaml", &text) {
                prop_assert!(causes(&error).contains("s.yaml"));
            }
        }
    }
}
