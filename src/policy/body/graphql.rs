//! What a GraphQL request does.

use graphql_parser::query::{Definition, Mutation, OperationDefinition, Selection, Value, parse_query};
use serde::Deserialize;

#[derive(Debug, PartialEq)]
pub enum Operation {
    Query,
    OpenPull { repository_id: String },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope {
    query: String,
    #[serde(default)]
    variables: serde_json::Value,
    #[serde(rename = "operationName")]
    _name: Option<String>,
}

impl Operation {
    /// `None` for any other.
    pub fn parse(json: &[u8]) -> Option<Self> {
        let Envelope { query, variables, .. } = serde_json::from_slice(json).ok()?;
        // Parsers disagree over where a comment or a block string ends.
        let query = query.replace("\r\n", "\n");
        if query.contains("\"\"\"")
            || query.contains(|c: char| !matches!(c, '\n' | '\t' | ' ') && (c.is_control() || c.is_whitespace()))
        {
            return None;
        }
        let document = parse_query::<&str>(&query).ok()?;
        let operations = Vec::from_iter(document.definitions.iter().filter_map(|definition| match definition {
            Definition::Operation(operation) => Some(operation),
            Definition::Fragment(_) => None,
        }));
        let reads = |operation: &&OperationDefinition<'_, &str>| {
            matches!(operation, OperationDefinition::Query(_) | OperationDefinition::SelectionSet(_))
        };
        match operations[..] {
            [OperationDefinition::Mutation(mutation)] => {
                pull_target(mutation, &variables).map(|repository_id| Self::OpenPull { repository_id })
            }
            _ => operations.iter().all(reads).then_some(Self::Query),
        }
    }
}

fn pull_target<'a>(mutation: &Mutation<'a, &'a str>, variables: &serde_json::Value) -> Option<String> {
    let [Selection::Field(field)] = &mutation.selection_set.items[..] else { return None };
    let ("createPullRequest", [("input", input)]) = (field.name, &field.arguments[..]) else { return None };
    let id = match input {
        Value::Variable(name) => variables.get(name)?.get("repositoryId")?.as_str()?,
        Value::Object(fields) => match fields.get("repositoryId")? {
            Value::Variable(name) => variables.get(name)?.as_str()?,
            Value::String(id) => id,
            _ => return None,
        },
        _ => return None,
    };
    Some(id.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(query: &str) -> Option<Operation> {
        Operation::parse(serde_json::json!({ "query": query, "variables": { "id": "R" } }).to_string().as_bytes())
    }

    #[test]
    fn a_mutation_cannot_hide() {
        assert_eq!(
            parse("# mutation\r\nquery A { search(q: \"mutation {\") { ...F } } fragment F on T { a }"),
            Some(Operation::Query)
        );
        let open = "createPullRequest(input: {repositoryId: $id}) { url }";
        assert_eq!(parse(&format!("mutation {{ {open} }}")), Some(Operation::OpenPull { repository_id: "R".into() }));
        for query in [
            "query A { a } mutation B { merge { a } }",
            "{ a } #\rmutation { merge { a } }",
            "mutation { createPullRequest: merge(input: {repositoryId: $id}) { a } }",
            "mutation { ...F } fragment F on Mutation { merge { a } }",
            &format!("mutation {{ {open} merge {{ a }} }}"),
            &format!("mutation A {{ {open} }} mutation B {{ merge {{ a }} }}"),
            &"{ a ".repeat(100_000),
            &format!("{{ a(b: {}) }}", "[".repeat(100_000)),
        ] {
            assert_eq!(parse(query), None, "{query:.80}");
        }
        for json in [
            r#"{"query":"{a}","query":"mutation{a}"}"#,
            r#"{"query":"{a}","Query":"mutation{a}"}"#,
            r#"[{"query":"{a}"}]"#,
        ] {
            assert_eq!(Operation::parse(json.as_bytes()), None);
        }
    }
}
