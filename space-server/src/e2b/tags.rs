//! E2B's templates have builds and tags. Each tag is a template of ours, whose labels say which.
//!
//! The tag `default` has the template's own name, so any template of ours is one of E2B's too.

use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use space_core::Name;
use space_sandbox::{BuildTemplate, Error, ErrorKind, Result, Role, Runtime, Template};

use super::{ENVD_VERSION, date, network, page, rest, sandboxes::done};
use crate::{
    call::{Answer, Call, invalid, ok},
    refusal::json,
    route::Route,
};

pub(super) const DEFAULT: &str = "default";
const NAME: &str = "space.e2b.name";
const TAG: &str = "space.e2b.tag";
const BUILD: &str = "space.e2b.build";
const MAX_TAGS: usize = 64;
const MAX_TAG: usize = 128;

pub(super) fn routes() -> Vec<Route> {
    vec![
        rest("GET", "/templates", Role::Viewer, async |call| {
            ok(Vec::from_iter(described(&call).await?.into_iter().map(|(_, it)| it)))
        }),
        rest("GET", "/v2/templates", Role::Viewer, async |call| {
            page(&call, described(&call).await?, false)
        }),
        rest("GET", "/templates/{template}", Role::Viewer, inspect),
        rest("GET", "/v2/templates/{template}", Role::Viewer, inspect),
        rest("GET", "/templates/aliases/{template}", Role::Viewer, exists),
        rest("GET", "/templates/{template}/builds", Role::Viewer, list_builds),
        rest("GET", "/templates/{template}/tags", Role::Viewer, list_tags),
        rest("POST", "/templates/tags", Role::Operator, assign),
        rest("DELETE", "/templates/tags", Role::Operator, remove),
    ]
}

/// What the SDKs take for the id of a build.
pub(super) fn uuid(bytes: &[u8]) -> String {
    let hex = |part: &[u8]| String::from_iter(part.iter().map(|byte| format!("{byte:02x}")));
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex(&bytes[range])).join("-")
}

fn uuid_of(text: String) -> String {
    uuid(digest(&SHA256, text.as_bytes()).as_ref())
}

/// The name and the tag in `NAME` or `NAME:TAG`.
pub(super) fn split(reference: &str) -> (&str, &str) {
    reference.split_once(':').unwrap_or((reference, DEFAULT))
}

pub(super) fn check(tags: &[String]) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let is_tag = |tag: &&String| (1..=MAX_TAG).contains(&tag.len()) && tag.bytes().all(is_plain);
    match tags.iter().find(|tag| !is_tag(tag)) {
        Some(tag) => Err(invalid(format!("{tag:.MAX_TAG$?} is not a tag"))
            .with_remedy(format!("use 1 to {MAX_TAG} letters, digits, '-', '_' and '.'"))),
        None if tags.len() > MAX_TAGS => Err(invalid(format!("give at most {MAX_TAGS} tags"))),
        None => Ok(()),
    }
}

/// Our name for a tag of a template. It is cut to fit, and its hash keeps it apart from any other.
pub(super) fn stored_name(name: &str, tag: &str) -> String {
    match tag {
        DEFAULT => name.into(),
        _ => format!("{name:.39}.{tag:.9}.{:.13}", uuid_of(format!("{name}:{tag}"))),
    }
}

pub(super) fn labelled(
    template: BuildTemplate,
    name: &str,
    tag: &str,
    build: &str,
) -> BuildTemplate {
    template.label(NAME, name).label(TAG, tag).label(BUILD, build)
}

pub(super) struct Tagged {
    name: String,
    tag: String,
    build: String,
    pub(super) template: Template,
}

impl From<Template> for Tagged {
    fn from(template: Template) -> Self {
        let label = |key| template.labels().get(key).cloned();
        let name = label(NAME).unwrap_or(template.name().into());
        let tag = label(TAG).unwrap_or(DEFAULT.into());
        let build = label(BUILD).unwrap_or(uuid_of(format!("{name} {:?}", template.built())));
        Self { name, tag, build, template }
    }
}

impl Tagged {
    fn time(&self) -> SystemTime {
        self.template.built().unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// Gives its build these tags too. Each is a build with no steps, which shares all that is cached.
    pub(super) async fn copy_to(&self, runtime: &Runtime, tags: &[String]) -> Result<()> {
        for tag in tags.iter().filter(|tag| **tag != self.tag) {
            let copy = runtime.templates().build(stored_name(&self.name, tag));
            let copy = labelled(copy.image(self.template.name()), &self.name, tag, &self.build);
            let was_built_by_e2b = self.template.labels().contains_key(BUILD);
            if was_built_by_e2b { copy.policy(network::open()) } else { copy }.await?;
        }
        Ok(())
    }
}

async fn all(runtime: &Runtime) -> Result<Vec<Tagged>> {
    let mut all = Vec::from_iter(runtime.templates().list().await?.into_iter().map(Tagged::from));
    all.sort_by(|a, b| (&a.name, a.time()).cmp(&(&b.name, b.time())));
    Ok(all)
}

/// The tags of a template, the oldest first. It has at least one.
pub(super) async fn of(runtime: &Runtime, name: &str) -> Result<Vec<Tagged>> {
    let mut own = all(runtime).await?;
    own.retain(|it| it.name == name);
    let missing = || Error::new(ErrorKind::NotFound, format!("template '{name}' not found"));
    Some(own).filter(|own| !own.is_empty()).ok_or_else(missing)
}

/// What `NAME`, `NAME:TAG` or `NAME:BUILD` stands for.
pub(super) async fn find(runtime: &Runtime, reference: &str) -> Result<Tagged> {
    let (name, tag) = split(reference);
    name.parse::<Name>()?;
    match runtime.templates().get(&stored_name(name, tag)).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        found => return found.map(Tagged::from),
    }
    of(runtime, name).await?.into_iter().find(|it| it.build == tag).ok_or_else(|| {
        Error::new(ErrorKind::NotFound, format!("tag '{tag}' does not exist for template '{name}'"))
    })
}

/// Each build that one of these tags has, the oldest first.
fn builds(tags: &[Tagged]) -> Vec<(SystemTime, Value)> {
    let mut builds = Vec::new();
    for first in tags {
        let same =
            Vec::from_iter(tags.iter().filter(|it| it.build == first.build).map(|it| &it.tag));
        let size = first.template.resources();
        let time = date(first.time());
        let build = json!({
            "buildID": first.build, "status": "ready", "tags": same, "envdVersion": ENVD_VERSION,
            "createdAt": time, "updatedAt": time, "finishedAt": time,
            "cpuCount": size.cpus(), "memoryMB": size.memory().as_mib(), "diskSizeMB": size.disk().as_mib(),
        });
        builds.extend((*same[0] == first.tag).then_some((first.time(), build)));
    }
    builds
}

/// A template with these tags, in all the forms that E2B's versions have.
fn describe(tags: &[Tagged]) -> Value {
    let builds = Vec::from_iter(builds(tags).into_iter().rev().map(|(_, it)| it));
    let default = builds.iter().find(|it| has_tag(it, DEFAULT));
    let mut described = default.unwrap_or(&builds[0]).clone();
    let name = &tags[0].name;
    let own = json!({
        "templateID": name, "names": [name], "aliases": [name], "public": false, "isDefault": false,
        "createdAt": date(tags[0].time()), "createdBy": null, "lastSpawnedAt": null, "spawnCount": 0,
        "buildStatus": "ready", "buildCount": builds.len(), "builds": builds,
    });
    for (field, value) in own.as_object().into_iter().flatten() {
        described[field] = value.clone();
    }
    default.into_iter().for_each(|build| described["defaultBuild"] = build.clone());
    described
}

fn has_tag(build: &Value, tag: &str) -> bool {
    build["tags"].as_array().is_some_and(|tags| tags.iter().any(|it| it == tag))
}

async fn described(call: &Call) -> Result<Vec<(SystemTime, Value)>> {
    let all = all(&call.runtime()).await?;
    let mut templates = Vec::new();
    for (tags, n) in all.chunk_by(|a, b| a.name == b.name).zip(0..) {
        // Pages go by time, and the first release's templates have none.
        let unknown = SystemTime::UNIX_EPOCH + std::time::Duration::from_nanos(n);
        templates.push((tags[0].template.built().unwrap_or(unknown), describe(tags)));
    }
    templates.sort_by_key(|(time, _)| *time);
    Ok(templates)
}

async fn in_path(call: &Call) -> Result<Vec<Tagged>> {
    of(&call.runtime(), split(call.part("template")).0).await
}

async fn inspect(call: Call) -> Answer {
    ok(describe(&in_path(&call).await?))
}

async fn exists(call: Call) -> Answer {
    let name = match call.part("template") {
        tagged if tagged.contains(':') => find(&call.runtime(), tagged).await?.name,
        _ => in_path(&call).await?.swap_remove(0).name,
    };
    ok(json!({ "templateID": name, "public": false }))
}

async fn list_builds(call: Call) -> Answer {
    let mut builds = builds(&in_path(&call).await?);
    let allows = |field, has: &dyn Fn(&str) -> bool| {
        call.query(field).is_none_or(|wanted| wanted.is_empty() || wanted.split(',').any(has))
    };
    builds.retain(|(_, build)| {
        allows("statuses", &|it| it == "ready") && allows("tags", &|tag| has_tag(build, tag))
    });
    page(&call, builds, false)
}

async fn list_tags(call: Call) -> Answer {
    let tag =
        |it: &Tagged| json!({ "tag": it.tag, "buildID": it.build, "createdAt": date(it.time()) });
    ok(Vec::from_iter(in_path(&call).await?.iter().map(tag)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tags {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

async fn assign(call: Call) -> Answer {
    let Tags { name, tags } = call.json().await?;
    check(&tags)?;
    let source = find(&call.runtime(), &name).await?;
    source.copy_to(&call.runtime(), &tags).await?;
    Ok(json(StatusCode::CREATED, json!({ "tags": tags, "buildID": source.build })))
}

async fn remove(call: Call) -> Answer {
    let Tags { name, tags } = call.json().await?;
    if tags.iter().any(|tag| tag == DEFAULT) {
        return Err(invalid("the tag `default` goes only with its template").into());
    }
    let runtime = call.runtime();
    for tagged in of(&runtime, &name).await?.into_iter().filter(|it| tags.contains(&it.tag)) {
        runtime.templates().remove(tagged.template.name()).await?;
    }
    done()
}
