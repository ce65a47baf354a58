// The slider, the tabs, the copy buttons and the gallery.

function connectSlider() {
  if (!slider) return;
  const card = slider.closest(".slider");
  slider.addEventListener("input", () => updateState({ stop: slider.valueAsNumber }));
  renderCallbacks.push(() => {
    slider.setAttribute("aria-valuetext", card.querySelector(".value").textContent);
    slider.disabled = "fixed" in queryAll(".panel")[state.tab].dataset;
  });
  new ResizeObserver(() => {
    document.documentElement.style.setProperty("--slider-height", `${card.offsetHeight + 8}px`);
  }).observe(card);
}

function connectTabs() {
  const tabs = queryAll("nav button");
  tabs.forEach((button, tab) => button.addEventListener("click", () => updateState({ tab })));
  renderCallbacks.push(() => {
    tabs.forEach((button, tab) => button.setAttribute("aria-pressed", tab === state.tab));
    for (const section of queryAll("[data-tab]")) section.hidden = Number(section.dataset.tab) !== state.tab;
  });
}

function connectCopyButtons() {
  for (const command of queryAll(".command")) {
    const [code, button] = queryAll("code, button", command);
    button.addEventListener("click", async () => {
      try {
        const args = queryAll(":scope > span:not([hidden])", code).map((arg) => arg.textContent);
        await navigator.clipboard.writeText(args.join(" ").trimEnd());
        button.textContent = "Copied";
      } catch {
        getSelection().selectAllChildren(code);
        button.textContent = "Selected";
      }
    });
    renderCallbacks.push(() => (button.textContent = "Copy"));
  }
}

function connectGallery() {
  const images = queryAll(".gallery figure")
    .map((figure) => ({
      figure,
      normal: figure.closest(".gallery").dataset.normal,
      verdicts: JSON.parse(figure.dataset.verdicts),
    }))
    .sort((first, second) => first.figure.dataset.rank - second.figure.dataset.rank);
  for (const section of queryAll(".gallery")) {
    const { normal, verdict } = section.dataset;
    renderCallbacks.push(() => {
      const members = images.filter((image) => image.normal === normal && getCurrentText(image.verdicts) === verdict);
      section.querySelector("div").replaceChildren(...members.map((image) => image.figure));
      section.querySelector(".count").textContent = members.length;
    });
  }
}
