// Names of objects and parts. Names typed into the page are kept in localStorage, and override those from --names.

let hasUnsavedNames = false; // True if a typed name is neither in localStorage nor downloaded.

const getNamesStorageKey = (level) => `vwlda names ${level} ${content.modelTags[level]}`;

/**
 * Apply the typed names. Each is stored as [name, the embedded name that it replaced]. If the embedded name has changed
 * since then, the names file is newer and takes precedence.
 */
function loadNames() {
  for (const [level, concepts] of Object.entries(conceptsByLevel)) {
    const typedNames = readStorage("localStorage", getNamesStorageKey(level));
    for (const concept of concepts) {
      const [typedName, replacedName] = typedNames[concept.index] ?? [];
      concept.name = replacedName === concept.embeddedName ? typedName : concept.embeddedName;
    }
  }
}

function renameConcept(concept, text) {
  concept.name = text.trim().replace(/\s+/g, " ");
  const storageKey = getNamesStorageKey(concept.level);
  const typedNames = {
    ...readStorage("localStorage", storageKey),
    [concept.index]: [concept.name, concept.embeddedName],
  };
  hasUnsavedNames = !writeStorage("localStorage", storageKey, typedNames);
  for (const status of document.querySelectorAll(".name-editor p")) setChildren(status, renderNameStatus());
}

/** Download all names as the CSV file that --names reads. */
function downloadNames() {
  // A leading tab, which --names strips, keeps spreadsheets from evaluating a name as a formula.
  const quoteField = (name) => `"${name.replace(/^[=+@-]/, "\t$&").replaceAll('"', '""')}"`;
  const lines = allConcepts
    .filter(({ name }) => name)
    .map(({ key, level, name }) => `${key},${quoteField(name)},${content.modelTags[level]}\n`);
  const file = new Blob(["\ufeffnumber,name,model\n", ...lines], { type: "text/csv" });
  createHtml("a", { href: URL.createObjectURL(file), download: "names.csv" }).click();
  hasUnsavedNames = false;
}

/** Return the first concept of the same level and name. As in vwlda's tables and maps, equal names are merged. */
function getCanonicalConcept(concept) {
  if (!concept.name) return concept;
  return conceptsByLevel[concept.level].find(({ name }) => name && normalizeText(name) === normalizeText(concept.name));
}

const getConceptUrl = ({ level, index }) => `#${level}/${index}`;
const getConceptTitle = ({ level, index, name }) => `${capitalizeText(level)} ${index}${name && `: ${name}`}`;
const getConceptColor = (concept) => getColor(getCanonicalConcept(concept).index);
const createConceptLink = (concept) => createLink(getConceptUrl(concept), getConceptTitle(concept));

function renderBadge(concept, text = `${concept.level} ${concept.index}`) {
  const { index } = getCanonicalConcept(concept);
  const style = `background:${getColor(index)};color:${getContrastColor(index)}`;
  return createHtml("span", { class: `badge ${concept.level}`, style }, text);
}

const renderConceptLabel = (concept) => createHtml("span", {}, renderBadge(concept), " ", concept.name);

function renderNameInput(concept, onRename = () => {}) {
  function handleInput({ target }) {
    renameConcept(concept, target.value);
    onRename();
  }
  return createHtml("input", {
    value: concept.name,
    maxlength: content.maxNameLength,
    placeholder: `Name this ${concept.level}`,
    "aria-label": `Name of ${concept.level} ${concept.index}`,
    input: handleInput,
  });
}

function renderNameStatus() {
  const nameCount = allConcepts.filter(({ name }) => name).length;
  const status = `${nameCount ? formatCount(nameCount, "name") : "Names that you type are"} stored in this browser.`;
  return [
    hasUnsavedNames ? createWarning("Browser storage is unavailable, so save the names before you leave.") : status,
    " To use them in tables, maps and other copies of this page, save them and pass ",
    createCode("--names names.csv"),
    " to run, infer or report.",
  ];
}

/** Render the optional `nameInput` with the download button and the storage status. */
function renderNameEditor(nameInput = null) {
  const button = createHtml("button", { click: downloadNames }, "Save names");
  return createDiv("name-editor", createDiv("toolbar", nameInput, button), createHint(renderNameStatus()));
}

for (const concept of allConcepts) concept.embeddedName = concept.name;
loadNames();
// Another tab has changed a name.
addEventListener("storage", () => {
  loadNames();
  refreshView();
});
addEventListener("beforeunload", (event) => hasUnsavedNames && event.preventDefault());
