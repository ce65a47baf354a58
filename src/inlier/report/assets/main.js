bindDynamicText();
connectSlider();
connectTabs();
connectCopyButtons();
connectScreening();
connectGallery();
queryAll(".table").forEach(connectTable);
updateState();
