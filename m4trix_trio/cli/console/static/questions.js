// Open questions, and the forms that answer them.

/** Gives a function that shows these questions. A card stays as it is while its question is open, with what was typed. */
function questionList(element) {
  const cards = new Map();
  return questions => {
    const ids = new Set(questions.map(each => each.id));
    for (const [id, card] of cards) if (!ids.has(id)) { card.remove(); cards.delete(id); }
    for (const each of questions) if (!cards.has(each.id)) cards.set(each.id, element.appendChild(questionCard(each)));
  };
}

function questionCard(question) {
  const answering = h("div");
  const open = () => get("schemas", { id: question.id }).then(
    schemas => fill(answering, Object.entries(schemas).map(([name, schema]) => answerForm(question, name, schema))),
    error => fill(answering, h("p.problem", error.message)));
  fill(answering, networks.length ? h("button.primary", { onclick: open }, "Answer…") : h("p.dim", "To answer here, start the console with MODULE:NAME."));
  return h("section.card.question",
    h("div", h("h3", question.name), facts([["For", question.role ?? "its principal"], ["Asked", when(question.at)], ["Run", runLink(question)], ["Principal", question.principal]]),
      jsonView(parseExactly(question.json))),
    answering);
}

/** A control for one field, and a function that gives its JSON, or "" if it is left out. */
function fieldFor(declared, isRequired) {
  const others = declared.anyOf?.filter(each => each.type !== "null"); // as in `str | None`
  const schema = others?.length === 1 ? { ...declared, ...others[0] } : declared;
  const choices = schema.enum ?? (schema.type === "boolean" ? [true, false] : null), isText = !choices && schema.type === "string";
  const control = choices
    ? h("select", { required: isRequired }, h("option"), choices.map(each => h("option", { value: JSON.stringify(each) }, String(each))))
    : h("textarea", { rows: 1, required: isRequired && !isText, placeholder: "default" in schema ? JSON.stringify(schema.default) : isText ? null : `${schema.type ?? "a value"}, as JSON` });
  return [control, () => isText && (control.value || isRequired) ? JSON.stringify(control.value) : control.value.trim()];
}

function answerForm(question, name, schema) {
  const resolved = part => part.$ref ? { ...schema.$defs?.[part.$ref.split("/").at(-1)], ...part } : part;
  const { properties = {}, required = [] } = resolved(schema), outcome = h("p", { role: "status" });
  const fields = Object.entries(properties).map(([key, part]) => [key, ...fieldFor(resolved(part), required.includes(key))]);
  const button = h("button.primary", `Send ${name}`);
  async function onsubmit(event) {
    event.preventDefault();
    const given = fields.filter(([, , read]) => read()).map(([key, , read]) => `${JSON.stringify(key)}:${read()}`);
    button.disabled = true;
    try {
      await post("answer", { id: question.id, name, json: `{${given}}` });
      fill(outcome, "The answer is stored.");
    } catch (error) {
      fill(outcome, h("span.problem", error.message));
      button.disabled = false;
    }
  }
  return h("form.answer", { onsubmit }, fields.map(([key, control]) => h("label", key, control)), button, outcome);
}

function questionsView(main, where, signal) {
  document.title = "Questions";
  const list = h("div"), end = h("div"), show = questionList(list), limit = Number(where.limit ?? 50);
  const onchange = event => { location.hash = address("questions", { role: event.target.value }); };
  fill(main, h("div.title", h("h1", "Open questions"), h("input", { type: "search", value: where.role, placeholder: "Role", "aria-label": "Role", onchange })), list, end);
  const drawEnd = whenChanged(([isEmpty, hasMore]) => fill(end, isEmpty && h("p.card.empty", "No question is waiting for an answer."),
    hasMore && h("p.pages", h("a", { href: address("questions", { ...where, limit: limit * 4 }) }, `These are the oldest ${limit}. Show more`))));
  return watch(signal, async () => {
    const { questions, hasMore } = await get("questions", { role: where.role, limit }, signal);
    show(questions);
    drawEnd([!questions.length, hasMore]);
  });
}
