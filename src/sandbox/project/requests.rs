//! What detection would widen, in the words that the user is shown. Their yes is stored as these very lines.

use crate::model::image_choice::pinned_build;
use sbx_base::text::lines;
use sbx_detect::{Build, BuildInputs, DevContainer};
use sbx_image::oci::Source;
use sbx_kit::{Step, ToolRecipe};
use std::ffi::OsStr;

/// What each of a dev container's requests starts with.
pub const OF_CONTAINER: &str = "devcontainer.json: ";

/// `None` if the tool needs no host of its own.
pub fn host_request(tool: &str) -> Option<String> {
    let recipe = ToolRecipe::of(tool);
    let hosts = recipe.entries().into_iter().map(|entry| entry.network.to_string());
    Some(format!("let {tool} download from {}", sbx_base::text::some_of(hosts, usize::MAX)?))
}

pub fn docker_request(compose_file: &str) -> String {
    format!("use the kit docker, which downloads from @docker, for {compose_file}")
}

pub fn container_startup(container: &DevContainer) -> Vec<Step> {
    let on_start = container.on_start.iter().cloned().map(Step::script);
    on_start.chain(container.on_attach.iter().cloned().map(Step::background_script)).collect()
}

fn describe_build(build: &Build, name: &OsStr) -> String {
    let arguments = build.args.iter().map(|(name, value)| format!(" {name}={value}"));
    let arguments = String::from_iter(arguments.chain(build.target.iter().map(|target| format!(" to {target}"))));
    // The host pulls them with the user's logins. A Dockerfile that cannot be read is not built.
    let inputs = build.text().and_then(|text| BuildInputs::for_approval(&text, &build.args, build.target.as_deref()));
    let images = inputs.map(|inputs| Vec::from_iter(inputs.images).join(" and ")).unwrap_or_default();
    let name = name.display();
    format!("{name} ({:.12}){arguments} from {images}, in a guest that downloads from @docker", build.digest)
}

/// For an `image` setting. A Dockerfile's line changes with its text.
pub fn image_requests(image: Option<&Source>) -> Vec<String> {
    match image.and_then(|image| pinned_build(image).ok()?) {
        Some(build) => lines("build ", [describe_build(&build, build.dockerfile.as_os_str())]),
        None => lines("start from the image ", image),
    }
}

/// A change of any of them makes all wait again.
pub fn container_requests(container: &DevContainer) -> Vec<String> {
    let build = container.build.iter().map(|it| describe_build(it, it.dockerfile.file_name().unwrap_or_default()));
    let all = [
        lines("start from the image ", &container.image),
        lines("build ", build),
        lines("install ", &container.tools),
        lines("use the kit ", container.wants_docker.then_some("docker")),
        lines("set ", container.env.iter().map(|(name, value)| format!("{name}={value}"))),
        lines("publish ", &container.ports),
        lines("at set-up, run ", &container.on_create),
        lines("at each boot, run ", container_startup(container).iter().map(Step::describe)),
    ];
    all.concat().iter().map(|line| format!("{OF_CONTAINER}{line}")).collect()
}
