//! Fields that several requests share: the schema of each, and the check that enforces it.

use crate::problem::{ApiResult, Code};
use sbx_sandbox::model::env_vars::Variables;
use std::collections::BTreeMap;
use utoipa::openapi::{KnownFormat, Object, ObjectBuilder, RefOr, Schema, SchemaFormat, Type};

const MAX_LABELS: usize = 32;
const MAX_LABEL: usize = 256;

fn text() -> ObjectBuilder {
    ObjectBuilder::new().schema_type(Type::String)
}

fn map(description: &str, keys: ObjectBuilder, values: ObjectBuilder) -> ObjectBuilder {
    let map = ObjectBuilder::new().description(Some(description));
    map.property_names(Some(keys.build())).additional_properties(Some(values))
}

pub fn variables() -> Object {
    map(
        "Environment variables to set.",
        text().pattern(Some("^[A-Za-z_.][A-Za-z0-9_.]*$")),
        text().pattern(Some(r"^[^\x00]*$")),
    )
    .build()
}

pub fn check_variables(all: &Variables) -> ApiResult<()> {
    match all.iter().find(|(name, value)| sbx_base::text::dotenv::check_name(name).is_err() || value.contains('\0')) {
        Some((name, _)) => Err(Code::Invalid.because(
            format!("env: {name:?} cannot be an environment variable"),
            "letters, digits and underscores in its name, and no NUL in its value",
        )),
        None => Ok(()),
    }
}

pub fn labels() -> Object {
    let short = || text().max_length(Some(MAX_LABEL));
    let labels = map("Notes by which to find it. Its metrics carry them too.", short().min_length(Some(1)), short());
    labels.max_properties(Some(MAX_LABELS)).build()
}

pub fn check_labels(all: &BTreeMap<String, String>) -> ApiResult<()> {
    let is_long = |text: &String| text.chars().count() > MAX_LABEL;
    if all.len() > MAX_LABELS || all.iter().any(|(key, value)| key.is_empty() || is_long(key) || is_long(value)) {
        let hint = format!("up to {MAX_LABELS}, with keys and values of up to {MAX_LABEL} characters");
        return Err(Code::Invalid.because("labels: there are too many, or one is empty or too long", hint));
    }
    Ok(())
}

/// Any bytes.
pub struct Bytes;

impl utoipa::ToSchema for Bytes {}

impl utoipa::PartialSchema for Bytes {
    fn schema() -> RefOr<Schema> {
        text().format(Some(SchemaFormat::KnownFormat(KnownFormat::Binary))).into()
    }
}
