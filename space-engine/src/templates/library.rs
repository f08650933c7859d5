//! The templates of every namespace, by name.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use space_api::types::Template;
use space_core::{Document, Error, ErrorKind, Name, Result, lock};

use super::TemplateRecord;
use crate::{
    documents::{Documents, Subscriber},
    stored,
    tasks::{KeyedLock, Tasks},
};

pub(crate) const KIND: &str = "template";

/// The stored templates.
#[derive(Debug)]
pub struct Library {
    /// By namespace and name. Each is decoded when it is used, so a damaged one spoils no other.
    templates: Mutex<BTreeMap<(Name, Name), Document>>,
    storing: KeyedLock<(Name, Name)>,
    documents: Arc<Documents>,
    tasks: Arc<Tasks>,
}

fn decode(document: &Document) -> Result<TemplateRecord> {
    stored::decode(document.body.as_bytes(), format_args!("the template {}", document.id))
}

impl Subscriber for Library {
    fn apply(&self, document: &Document) -> Result<()> {
        let key = stored::names(document)?;
        match document.body.is_empty() {
            true => lock(&self.templates).remove(&key),
            false => lock(&self.templates).insert(key, document.clone()),
        };
        Ok(())
    }
}

impl Library {
    pub(crate) fn new(documents: &Arc<Documents>, tasks: Arc<Tasks>) -> Arc<Self> {
        let library = Arc::new(Self {
            templates: Mutex::default(),
            storing: KeyedLock::default(),
            documents: documents.clone(),
            tasks,
        });
        documents.subscribe(KIND, &library);
        library
    }

    fn document(&self, namespace: &Name, name: &Name) -> Result<Document> {
        let document = lock(&self.templates).get(&(namespace.clone(), name.clone())).cloned();
        document.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no template \"{name}\""))
                .with_remedy(format!("for an image, write {name}:latest, or tar:FILE"))
        })
    }

    pub(crate) fn contains(&self, namespace: &Name, name: &Name) -> bool {
        self.document(namespace, name).is_ok()
    }

    /// The template with this name.
    pub fn get(&self, namespace: &Name, name: &Name) -> Result<TemplateRecord> {
        decode(&self.document(namespace, name)?)
    }

    pub(crate) fn list(&self, namespace: &Name) -> Result<Vec<Template>> {
        let all = lock(&self.templates);
        let own = all.iter().filter(|((owner, _), _)| owner == namespace);
        own.map(|(_, document)| Ok(decode(document)?.describe())).collect()
    }

    /// Those of every namespace.
    pub(crate) fn all(&self) -> Result<Vec<TemplateRecord>> {
        lock(&self.templates).values().map(decode).collect()
    }

    /// Stores a template in place of any other of its name, or with no `record` removes that.
    pub(crate) async fn store(
        self: &Arc<Self>,
        namespace: &Name,
        name: &Name,
        record: Option<&TemplateRecord>,
    ) -> Result<()> {
        let body = record.map(stored::encode).transpose()?;
        let library = self.clone();
        let namespace = namespace.clone();
        let name = name.clone();
        let store = async move {
            let _storing = library.storing.lock((namespace.clone(), name.clone())).await;
            library.documents.refresh().await?;
            let last = library.document(&namespace, &name).map(|document| document.generation);
            let generation = if body.is_some() { last.unwrap_or(0) + 1 } else { last? };
            let id = format!("{namespace}/{name}");
            library
                .documents
                .store(Document::new(KIND, id, generation, body.unwrap_or_default()))
                .await
        };
        self.tasks.finish(store).await
    }
}
