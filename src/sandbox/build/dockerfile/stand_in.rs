//! What stands in for one of Docker's templates in a build: the builder guest's own root file system.
//!
//! It is mounted in the place of an empty image's layer, so it is never copied, and the result holds only what the build
//! added. A sandbox then gets that as one more layer on the builder's.

use crate::build::builder_guest::as_root;
use crate::build::layer_guest::{Installed, LayerBuilder};
use crate::build::layers::prepare_with_tools;
use crate::build::overlay::Overlay;
use crate::build::{BuildNetworkPolicy, ToolInstaller};
use crate::context::Context;
use crate::machine::guest_client::Guest;
use crate::model::env_vars::Variables;
use anyhow::Result;
use sbx_detect::BuildInputs;
use sbx_image::{Base, Origin, debian, oci};
use sbx_kit::{DockerTemplate, KitStack, docker_environment};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

pub const TAG: &str = "sbx-template";
/// How many its image has.
pub const LAYERS: usize = 1;
const IMPORT: &str = r#"tag=$1; shift
    tar -cf - --no-recursion -C / tmp | docker import -c 'USER agent' -c 'WORKDIR /home/agent/workspace' \
        -c 'CMD ["bash", "-l"]' "$@" - "$tag"
    mount --bind / "$(docker image inspect --format '{{.GraphDriver.Data.UpperDir}}' "$tag")""#;

/// What a builder guest has besides Docker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StandIn {
    agents: BTreeSet<String>,
    tools: BTreeSet<String>,
}

impl StandIn {
    /// `None` if the Dockerfile names no template. A stage that is only copied from gets an agent only if it runs that.
    pub fn for_build(text: &str, inputs: &BuildInputs) -> Option<Self> {
        let mut found = None;
        for (image, template) in inputs.images.iter().filter_map(|image| Some((image, DockerTemplate::of(image)?))) {
            let is_used =
                |agent: &&str| inputs.base_image.as_ref() == Some(image) || docker_environment::calls(text, agent);
            let stand_in =
                found.get_or_insert_with(|| Self { tools: docker_environment::tools_for(text), ..Self::default() });
            stand_in.agents.extend(template.agent().filter(is_used).map(String::from));
        }
        found
    }

    pub fn kits(&self) -> Vec<&str> {
        ["docker"].into_iter().chain(self.agents.iter().map(String::as_str)).collect()
    }

    pub fn prepare(&self, ctx: &Context<'_>) -> Result<Base> {
        let tools = self.tools.iter().map(|tool| tool.parse()).collect::<Result<Vec<_>>>()?;
        let stack = KitStack::of_built_in(&self.kits());
        prepare_with_tools(&ToolInstaller::new(ctx), &stack, &tools, None, &BuildNetworkPolicy::default())
    }

    /// `source` was built on this, and is laid over it.
    pub fn beneath(&self, ctx: &Context<'_>, source: &oci::Source) -> Result<Base> {
        let builder = self.prepare(ctx)?;
        let oci::Found { digest, config, mut layers, .. } =
            oci::fetch(ctx.env, source, ctx.arch(), &ctx.home.cache, ctx.progress)?;
        let folder = ctx.cache.layer("image", &[&builder.name(), &source.to_string(), &digest]);
        if folder.0.exists() {
            return Ok(folder);
        }
        layers.drain(..LAYERS.min(layers.len()));
        let overlay = Overlay { layers, env: config.env.clone(), is_exact: true };
        LayerBuilder::new(ctx, &builder)?.fill(&folder, "what was built", &Default::default(), async |guest| {
            guest.output(docker_environment::set_up().exec("0")).await?;
            let image = Origin {
                source: source.clone(),
                digest: digest.clone(),
                env: overlay.apply(guest, &Variables::new()).await?,
                entrypoint: config.entrypoint.clone(),
                cmd: config.cmd.clone(),
                suite: Some(debian::SUITE.into()),
            };
            Ok(Installed { image: Some((folder.name(), image)), ..Installed::default() })
        })?;
        Ok(folder)
    }
}

/// The `ENV` of its image.
pub fn variables(builder: &Base) -> Result<Variables> {
    let mut env = builder.manifest()?.variables();
    docker_environment::add_variables(&mut env);
    Ok(env)
}

/// Makes the image `TAG` in a builder guest.
pub async fn import(guest: &Guest, env: &Variables) -> Result<()> {
    guest.output(docker_environment::set_up().exec("0")).await?;
    let mut script = as_root(IMPORT, TAG);
    script.command.extend(env.iter().map(|(name, value)| format!("--change=ENV {name}={value:?}")));
    guest.output(script).await.map(drop)
}

#[test]
fn a_builder_gets_only_what_the_build_uses() {
    let layers = |text: &str| {
        let stand_in = StandIn::for_build(
            text,
            &BuildInputs::of(text, &Default::default(), None, sbx_base::arch::Arch::HOST).unwrap(),
        )?;
        Some(Vec::from_iter(stand_in.kits().into_iter().chain(stand_in.tools.iter().map(String::as_str))).join(" "))
    };
    let from = "FROM docker/sandbox-templates:claude-code";
    let copied = "FROM scratch\nCOPY --from=0 /out /";
    assert_eq!(layers("FROM debian\nRUN uv sync"), None);
    assert_eq!(layers(from).unwrap(), "docker claude");
    assert_eq!(layers(&format!("{from}\nRUN uv sync\n{copied}")).unwrap(), "docker uv");
    assert_eq!(layers(&format!("{from}\nRUN claude --version\n{copied}")).unwrap(), "docker claude");
}
