//! Stacks kits and tools on a base. Each makes a layer in the cache, from the one beneath it.

use super::base_image::{fill_base, prepare_base};
use super::build_proxy::BuildAccess;
use super::dockerfile::Built;
use super::install_kit::{KitLayer, install_kit};
use super::install_tool::ToolInstaller;
use super::layer_guest::{Installed, LayerBuilder};
use super::network_policy::BuildNetworkPolicy;
use super::oci_cache::image_base;
use crate::context::Context;
use anyhow::{Context as _, Result};
use sbx_base::error::Hinted;
use sbx_detect::{ToolSpec, Version};
use sbx_image::{Base, Manifest, oci};
use sbx_kit::{Kit, KitRef, KitStack, ToolRecipe};
use sbx_policy::{OrgPolicy, OrgRequest};
use std::collections::BTreeMap;

enum Content<'a> {
    Kit(KitLayer<'a>),
    Tool(ToolSpec),
}

struct Layer<'a> {
    content: Content<'a>,
    folder: Base,
}

/// The context of an error from the layer of this kit or tool.
#[derive(Debug)]
pub(crate) struct FailedLayer {
    pub name: String,
    pub label: String,
}

impl std::fmt::Display for FailedLayer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot install {}", self.label)
    }
}

/// Names the layers without opening any, so the highest that is cached needs none of those beneath it.
struct Planner<'a, 'ctx> {
    ctx: &'a Context<'ctx>,
    layers: Vec<Layer<'a>>,
    beneath: String,
    /// The tools so far. Only the base's versions are known.
    present: BTreeMap<String, Option<Version>>,
}

impl<'a> Planner<'a, '_> {
    fn push(&mut self, kind: &str, recipe: [&str; 2], content: Content<'a>) {
        let folder = self.ctx.cache.layer(kind, &[&self.beneath, recipe[0], recipe[1]]);
        self.beneath = folder.name();
        self.layers.push(Layer { content, folder });
    }

    /// `wanted` are the sandbox's own tools, which decide the version where `tool` leaves it open.
    fn push_tool(&mut self, tool: &ToolSpec, wanted: &[ToolSpec]) -> Result<()> {
        let tool = wanted.iter().find(|it| it.name == tool.name && tool.version.is_any()).unwrap_or(tool);
        let is_planned =
            self.layers.iter().any(|it| matches!(&it.content, Content::Tool(other) if other.name == tool.name));
        let is_present = self.present.get(&tool.name).is_some_and(|version| {
            tool.version.is_any() || version.as_ref().is_some_and(|version| tool.version.matches(version))
        });
        if is_planned || is_present {
            return Ok(());
        }
        let recipe = ToolRecipe::of(&tool.name);
        if let Some(need) = &recipe.needs {
            self.push_tool(&need.parse()?, wanted)?;
        }
        self.present.extend(recipe.provides.iter().chain([&tool.name]).map(|name| (name.clone(), None)));
        self.push("tool", [&tool.to_string(), &ToolInstaller::cache_key(&recipe)?], Content::Tool(tool.clone()));
        Ok(())
    }
}

/// One for each kit and tool that installs anything, from the lowest up. The base has the `included` kits.
fn plan_layers<'a>(
    ctx: &'a Context<'_>,
    base: &Manifest,
    included: &[&str],
    stack: &'a KitStack,
    tools: &[ToolSpec],
    network: &'a BuildNetworkPolicy,
) -> Result<Vec<Layer<'a>>> {
    let present = base.versions.iter().map(|(name, version)| (name.clone(), version.parse().ok())).collect();
    let mut planner = Planner { ctx, layers: Vec::new(), beneath: base.id.clone(), present };
    let has_own_image = base.image.is_some() && included.is_empty();
    for (kit_ref, kit) in stack.each()? {
        for tool in &kit.tools {
            // Docker's kits only expect what its templates have, so another series that the sandbox asks for wins.
            let gives_way = kit.docker.format.is_some() && !tool.version.is_any();
            let newest = format!("{}.999.0", tool.version).parse::<Version>().ok().filter(|_| gives_way);
            let is_other = |it: &&ToolSpec| it.name == tool.name && newest.iter().any(|new| !it.version.matches(new));
            let is_provided = stack.each()?.any(|(_, kit)| kit.provides.contains_key(&tool.name));
            match tools.iter().find(is_other) {
                Some(wanted) => planner.push_tool(wanted, tools)?,
                None if gives_way && (is_provided || has_own_image) => {}
                None => planner.push_tool(tool, tools)?,
            }
        }
        let Some(recipe) = kit_ref.recipe(kit)? else { continue };
        if kit_ref.origin.is_none() && included.contains(&kit.name.as_str()) {
            let usual = KitRef::built_in(&kit.name);
            if usual.recipe(&usual.kit()?)?.as_ref() == Some(&recipe) {
                continue;
            }
        }
        let layer = KitLayer::new(kit_ref, kit, network);
        let host_overrides = serde_json::to_string(&layer.host_overrides())?;
        let kind = if kit_ref.origin.is_some() { "kit" } else { &kit_ref.name };
        planner.push(kind, [&recipe, &host_overrides], Content::Kit(layer));
        for name in kit.provides.keys() {
            let version = planner.present.entry(name.clone()).or_default();
            version.take_if(|_| kit.pins(name));
        }
    }
    // A tool goes after those that could bring another version of it.
    let (dependent, independent): (Vec<_>, Vec<_>) =
        tools.iter().partition(|it| ToolRecipe::of(&it.name).needs.is_some());
    for tool in independent.into_iter().chain(dependent) {
        planner.push_tool(tool, tools)?;
    }
    Ok(planner.layers)
}

/// The built-in kits that are installed straight on `base`, with their default arguments, and where.
pub(crate) fn installed_kits(ctx: &Context<'_>, base: &Base) -> Vec<(&'static str, Base)> {
    let Ok(manifest) = base.manifest() else { return Vec::new() };
    let folder = |name| {
        let stack = KitStack::built_in(name);
        let network = BuildNetworkPolicy::default();
        let top = plan_layers(ctx, &manifest, &[], &stack, &[], &network).ok()?.pop();
        Some((name, top.map_or(Base(base.0.clone()), |layer| layer.folder)))
    };
    Kit::names().filter_map(folder).filter(|(_, folder)| folder.0.exists()).collect()
}

/// Builds what is missing. With a full cache it starts nothing and needs no network.
pub fn prepare(
    ctx: &Context<'_>,
    stack: &KitStack,
    image: Option<&oci::Source>,
    network: &BuildNetworkPolicy,
) -> Result<Base> {
    prepare_with_tools(&ToolInstaller::new(ctx), stack, &[], image, network)
}

pub(crate) fn prepare_with_tools(
    installer: &ToolInstaller<'_, '_>,
    stack: &KitStack,
    tools: &[ToolSpec],
    image: Option<&oci::Source>,
    network: &BuildNetworkPolicy,
) -> Result<Base> {
    let ctx = installer.ctx;
    let mut top = image.map_or_else(|| prepare_base(ctx), |image| image_base(ctx, image, false))?;
    let mut manifest = top.manifest()?;
    if image.is_some() && !tools.is_empty() {
        top = with_versions(ctx, &top, &manifest)?;
        manifest = Manifest { id: format!("{} with versions", manifest.id), ..top.manifest()? };
    }
    let built_on = image.and_then(|image| Built::of(ctx, image)).map(|built| built.beneath()).transpose()?;
    let included = built_on.as_ref().and_then(|it| it.stand_in.as_ref()).map(|it| it.kits()).unwrap_or_default();
    let mut layers = plan_layers(ctx, &manifest, &included, stack, tools, network)?;
    let org = OrgPolicy::of_this_host()?;
    for layer in &layers {
        // To an organisation, a tool is a kit. Any package's name will do for one, so only the known ones are built in.
        let tools = match &layer.content {
            Content::Kit(layer) => layer.kit.install.tools(),
            Content::Tool(tool) => vec![tool.clone()],
        };
        for tool @ ToolSpec { name, .. } in &tools {
            let request = || OrgRequest::kit(name, &format!("tool:{name}"), ToolRecipe::is_known(name));
            let permitted = org.permits(request).hint("`sbx policy org` lists its rules");
            let name = if let Content::Kit(kit) = &layer.content { kit.name() } else { name };
            permitted.context(FailedLayer { name: name.into(), label: tool.to_string() })?;
        }
    }
    layers.drain(..layers.iter().rposition(|layer| layer.folder.0.exists()).unwrap_or(0));
    for Layer { content, folder } in layers {
        let (built, name, label) = match &content {
            _ if folder.0.exists() => (Ok(()), "", String::new()),
            Content::Kit(kit) => (install_kit(installer, kit, &top, &folder), kit.name(), kit.label().into()),
            Content::Tool(tool) => (installer.install(tool, &top, &folder), tool.name.as_str(), tool.to_string()),
        };
        built.map_err(|error| error.context(FailedLayer { name: name.into(), label }))?;
        top = folder;
    }
    Ok(top)
}

/// An OCI image as a layer whose manifest says which tools it has, so that those are not installed again.
fn with_versions(ctx: &Context<'_>, image: &Base, manifest: &Manifest) -> Result<Base> {
    let folder = ctx.cache.layer("tool", &[&manifest.id, "versions"]);
    if !folder.0.exists() {
        let builder = LayerBuilder::new(ctx, image)?;
        builder.fill(&folder, "a list of the image's tools", &BuildAccess::default(), async |guest| {
            let mut installed = Installed::default();
            for &tool in sbx_detect::KNOWN_TOOLS {
                // It fails for one that the image lacks.
                if let Ok(Some(version)) = builder.probe(guest, tool).await {
                    installed.versions.insert(tool.into(), version);
                }
            }
            Ok(installed)
        })?;
    }
    Ok(folder)
}

/// Builds the base anew from today's packages. Returns the agents that the old one had.
pub fn update_base(ctx: &Context<'_>) -> Result<Vec<KitStack>> {
    let agents = installed_kits(ctx, &ctx.cache.base()).into_iter().map(|(name, _)| KitStack::built_in(name));
    fill_base(ctx, ctx.cache.next_base()).map(|_| agents.collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::create::KitOptions;
    use sbx_base::home::Home;

    /// The layers of a shell with these mixins and tools, on a base with Node 20 and npm 9.
    fn layers(mixins: &str, tools: &str) -> String {
        let root = tempfile::tempdir().unwrap();
        let env = Default::default();
        let ctx = Context::at(Home::under(root.path()), &env, &sbx_base::progress::Silent).unwrap();
        let mixins = mixins.split_whitespace().map(|name| name.parse().unwrap()).collect();
        let stack = crate::create::resolve_kits::resolve_stack(
            &ctx,
            &KitOptions { mixins, yes: true, ..Default::default() },
            &[],
        );
        let base = serde_json::json!({"id": "a", "registries": {}, "versions": {"node": "20.19.2", "npm": "9.2.0"}});
        let tools = Vec::from_iter(tools.split_whitespace().map(|tool| tool.parse().unwrap()));
        let (stack, base) = (stack.unwrap(), serde_json::from_value(base).unwrap());
        let name = |layer: &Layer<'_>| match &layer.content {
            Content::Kit(kit) => format!("kit:{}", kit.name()),
            Content::Tool(tool) => tool.to_string(),
        };
        Vec::from_iter(plan_layers(&ctx, &base, &[], &stack, &tools, &Default::default()).unwrap().iter().map(name))
            .join(" ")
    }

    #[test]
    fn what_the_base_or_a_mixin_has_is_not_installed() {
        assert_eq!(layers("", "node@20 npm@9"), "");
        assert_eq!(layers("node rust", "node@>=18 pnpm rust"), "kit:node kit:rust");
        assert_eq!(layers("rust", "rust@1.81"), "kit:rust rust@1.81");
    }

    #[test]
    fn a_docker_kit_gets_a_newer_node_unless_another_was_chosen() {
        let folder = tempfile::tempdir().unwrap();
        let text = "{schemaVersion: '2', kind: mixin, name: k, setup: {install: [{command: npm i -g a}]}}";
        std::fs::write(folder.path().join("spec.yaml"), text).unwrap();
        let kit = folder.path().display().to_string();
        assert_eq!(layers(&kit, "node@>=18"), "node@24 kit:k");
        assert_eq!(layers(&kit, "node@22"), "node@22 kit:k");
        assert_eq!(layers(&format!("node {kit}"), ""), "kit:node kit:k");
    }

    #[test]
    fn a_tool_comes_after_what_it_runs_on() {
        assert_eq!(layers("", "npm@9 pnpm node@22"), "node@22 npm@9 pnpm");
        assert_eq!(layers("", "gradle maven java@17"), "java@17 gradle");
    }

    #[test]
    fn a_kits_tool_goes_beneath_it_at_the_version_that_the_sandbox_wants() {
        assert_eq!(layers("postgres", "uv postgres@16"), "postgres@16 kit:postgres uv");
    }
}
